package shop;

import jakarta.servlet.http.HttpSession;
import java.io.Serializable;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.Collections;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import org.springframework.boot.autoconfigure.condition.ConditionalOnWebApplication;
import org.springframework.boot.autoconfigure.condition.ConditionalOnWebApplication.Type;
import org.springframework.security.authentication.AbstractAuthenticationToken;
import org.springframework.security.authentication.AnonymousAuthenticationToken;
import org.springframework.security.authentication.UsernamePasswordAuthenticationToken;
import org.springframework.security.core.Authentication;
import org.springframework.security.core.GrantedAuthority;
import org.springframework.security.core.authority.AuthorityUtils;
import org.springframework.security.core.context.SecurityContextImpl;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.RequestParam;
import org.springframework.web.bind.annotation.RestController;

/** Stores the authentications that an app's own login code can leave in a session. */
@RestController
@ConditionalOnWebApplication(type = Type.SERVLET)
class CustomLogins {
  static class GuestToken extends AnonymousAuthenticationToken {
    private static final long serialVersionUID = 1;

    GuestToken(Collection<GrantedAuthority> authorities) {
      super("key", "ada", authorities);
    }
  }

  /** Keeps its authorities in a collection of the app's choice. */
  static class CustomToken extends AbstractAuthenticationToken {
    private static final long serialVersionUID = 1;
    private final Collection<GrantedAuthority> authorities;
    private final Object principal = "ada";

    CustomToken(Collection<GrantedAuthority> authorities) {
      super(List.of());
      this.authorities = authorities;
      setAuthenticated(true);
    }

    @Override
    public Collection<GrantedAuthority> getAuthorities() {
      return authorities;
    }

    @Override
    public Object getCredentials() {
      return null;
    }

    @Override
    public Object getPrincipal() {
      return principal;
    }
  }

  /** Like a JPA entity, it refers to the other authorities, so they are serialized inside it. */
  record Role(String authority, List<GrantedAuthority> related) implements GrantedAuthority {
    @Override
    public String getAuthority() {
      return authority;
    }
  }

  /** A principal whose name is in no field that a reader could know. */
  record Customer(int number) implements Serializable {}

  @GetMapping("/authenticate")
  void storeAuthentication(
      HttpSession session,
      String kind,
      @RequestParam(defaultValue = "") List<String> authorities,
      @RequestParam(defaultValue = "SPRING_SECURITY_CONTEXT") String attribute) {
    var authentication =
        createAuthentication(kind, AuthorityUtils.createAuthorityList(authorities));
    session.setAttribute(attribute, new SecurityContextImpl(authentication));
  }

  private static Authentication createAuthentication(String kind, List<GrantedAuthority> granted) {
    return switch (kind) {
      case "authenticated" ->
          UsernamePasswordAuthenticationToken.authenticated("ada", null, granted);
      case "unauthenticated" -> UsernamePasswordAuthenticationToken.unauthenticated("ada", null);
      case "anonymous" -> new AnonymousAuthenticationToken("key", "ada", granted);
      case "anonymous-subclass" -> new GuestToken(granted);
      case "customer" ->
          UsernamePasswordAuthenticationToken.authenticated(new Customer(7), null, granted);
      case "hash-set" -> new CustomToken(Collections.unmodifiableSet(new LinkedHashSet<>(granted)));
      case "immutable-set" -> new CustomToken(Set.copyOf(granted));
      case "array" -> new CustomToken(Arrays.asList(granted.toArray(GrantedAuthority[]::new)));
      case "entities" -> {
        List<GrantedAuthority> allAuthorities = new ArrayList<>(granted);
        allAuthorities.add(0, new Role("ROLE_USER", granted));
        yield new CustomToken(allAuthorities);
      }
      case "empty" -> null;
      default -> throw new IllegalArgumentException("unknown kind: " + kind);
    };
  }
}
