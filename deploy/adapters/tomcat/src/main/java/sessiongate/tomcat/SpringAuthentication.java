package sessiongate.tomcat;

import java.security.Principal;
import java.util.Collection;
import java.util.HashSet;
import java.util.Set;

/**
 * Reads Spring Security's {@code Authentication} by reflection, since only the app has its classes.
 */
final class SpringAuthentication {
  static final String CONTEXT_ATTRIBUTE = "SPRING_SECURITY_CONTEXT";

  private static final String PACKAGE_PREFIX = "org.springframework.security.";
  private static final String CONTEXT_TYPE = PACKAGE_PREFIX + "core.context.SecurityContext";
  private static final String AUTHENTICATION_TYPE = PACKAGE_PREFIX + "core.Authentication";
  private static final String AUTHORITY_TYPE = PACKAGE_PREFIX + "core.GrantedAuthority";
  private static final String ANONYMOUS_TOKEN_TYPE =
      PACKAGE_PREFIX + "authentication.AnonymousAuthenticationToken";
  private static final String REMEMBER_ME_TOKEN_TYPE =
      PACKAGE_PREFIX + "authentication.RememberMeAuthenticationToken";

  final Principal token;
  final boolean isAuthenticated;
  final Set<String> authorities = new HashSet<>();

  private SpringAuthentication(Principal token) throws ReflectiveOperationException {
    this.token = token;
    isAuthenticated = (Boolean) invokeGetter(token, AUTHENTICATION_TYPE, "isAuthenticated");
    Collection<?> grantedAuthorities =
        (Collection<?>) invokeGetter(token, AUTHENTICATION_TYPE, "getAuthorities");
    for (Object authority : grantedAuthorities) {
      authorities.add(String.valueOf(invokeGetter(authority, AUTHORITY_TYPE, "getAuthority")));
    }
  }

  /** Whether {@code value} is a {@code SecurityContext} or an {@code Authentication}. */
  static boolean isContextOrAuthentication(Object value) {
    return isInstance(value, CONTEXT_TYPE) || isInstance(value, AUTHENTICATION_TYPE);
  }

  /** Returns null if {@code value} holds no authentication, or an anonymous one. */
  static SpringAuthentication extractFrom(Object value) throws ReflectiveOperationException {
    Object token =
        isInstance(value, CONTEXT_TYPE)
            ? invokeGetter(value, CONTEXT_TYPE, "getAuthentication")
            : value;
    return isInstance(token, AUTHENTICATION_TYPE) && !isInstance(token, ANONYMOUS_TOKEN_TYPE)
        ? new SpringAuthentication((Principal) token)
        : null;
  }

  /**
   * The session does not record how many factors the app requires. A remember-me cookie is issued
   * after the first factor, and restores none.
   */
  boolean mayLackSecondFactor() {
    return isInstance(token, REMEMBER_ME_TOKEN_TYPE)
        || authorities.stream().filter(name -> name.startsWith("FACTOR_")).count() == 1;
  }

  /** Calls through the interface, because the class that implements it may not be public. */
  private static Object invokeGetter(Object target, String interfaceName, String getter)
      throws ReflectiveOperationException {
    return findSupertype(target.getClass(), interfaceName).getMethod(getter).invoke(target);
  }

  private static boolean isInstance(Object value, String typeName) {
    return value != null && findSupertype(value.getClass(), typeName) != null;
  }

  private static Class<?> findSupertype(Class<?> type, String name) {
    if (type == null || type.getName().equals(name)) {
      return type;
    }
    for (Class<?> implemented : type.getInterfaces()) {
      Class<?> supertype = findSupertype(implemented, name);
      if (supertype != null) {
        return supertype;
      }
    }
    return findSupertype(type.getSuperclass(), name);
  }
}
