package sessiongate.tomcat;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.ObjectInputStream;
import java.security.Principal;
import java.util.Arrays;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.catalina.Context;
import org.apache.catalina.Lifecycle;
import org.apache.catalina.LifecycleException;
import org.apache.catalina.Session;
import org.apache.catalina.session.StandardManager;
import org.apache.catalina.session.StandardSession;
import org.apache.catalina.util.CustomObjectInputStream;
import org.apache.juli.logging.Log;
import org.apache.juli.logging.LogFactory;
import org.apache.tomcat.util.IntrospectionUtils;
import sessiongate.tomcat.BlobStore.Records;

/**
 * Keeps a context's sessions in sessiongate. In {@code context.xml}:
 *
 * <pre>{@code <Manager className="sessiongate.tomcat.SessiongateManager"/>}</pre>
 *
 * <p>The inherited session map holds only what Tomcat's own manager left in {@code SESSIONS.ser},
 * until each session's next request takes it over.
 */
public final class SessiongateManager extends StandardManager {
  private static final int MAX_WARNINGS = 1000;
  private static final int MAX_USER_BYTES = 512;

  final Log log = LogFactory.getLog(SessiongateManager.class);
  private final Set<String> loggedWarnings = ConcurrentHashMap.newKeySet();

  /**
   * The sessions that this server has served, by record key, so that a timeout notifies listeners.
   */
  private final Map<String, ExpiryCheck> expiryChecks = new ConcurrentHashMap<>();

  private String apiUrl = System.getenv("SESSIONGATE_API");
  private String userAttribute;
  private String userProperty;
  private Set<String> requiredAuthorities;
  private ApiClient api;

  /** Positive if the app makes its session cookie persistent. */
  int cookieMaxAge;

  private static final class ExpiryCheck {
    final BlobStore store;
    final long deadline;

    ExpiryCheck(BlobStore store, long deadline) {
      this.store = store;
      this.deadline = deadline;
    }
  }

  public SessiongateManager() {
    setPathname("SESSIONS.ser");
    setPersistAuthentication(true);
  }

  /** The URL of the proxy's admin listener. The default is {@code SESSIONGATE_API}. */
  public void setApi(String apiUrl) {
    this.apiUrl = apiUrl;
  }

  /** The attribute that holds the user, for an app that does its own login. */
  public void setUserAttribute(String name) {
    userAttribute = name;
  }

  /** The path of bean properties from that attribute to the name, such as {@code account.email}. */
  public void setUserProperty(String path) {
    userProperty = path;
  }

  /**
   * The Spring Security authorities that a login must all have, separated by commas. Unless this is
   * set, an authentication with a single factor is treated as a guest.
   */
  public void setRequiredAuthorities(String names) {
    requiredAuthorities = new HashSet<>(Arrays.asList(names.trim().split("\\s*,\\s*")));
    requiredAuthorities.remove("");
  }

  @Override
  public void setContext(Context context) {
    super.setContext(context);
    if (context != null) {
      context.addLifecycleListener(
          event -> {
            if (Lifecycle.AFTER_START_EVENT.equals(event.getType())
                && !(context.getManager() instanceof SessiongateManager)) {
              warnOnce("bypassed: the app declares a Manager of its own");
            }
          });
    }
  }

  @Override
  protected void startInternal() throws LifecycleException {
    if (apiUrl == null) {
      throw new LifecycleException("sessiongate: set SESSIONGATE_API, or api on the Manager");
    }
    try {
      api = new ApiClient(apiUrl);
    } catch (IllegalArgumentException e) {
      throw new LifecycleException(
          "sessiongate: SESSIONGATE_API, or api on the Manager, is not an http or https URL", e);
    }
    cookieMaxAge =
        (Integer) getBeanProperty(getContext(), "servletContext.sessionCookieConfig.maxAge");
    SessionValve.install(getContext().getParent().getPipeline());
    super.startInternal();
  }

  @Override
  protected void stopInternal() throws LifecycleException {
    super.stopInternal();
    try {
      api.close();
    } catch (IOException e) {
      log.debug("sessiongate: cannot close a session API connection", e);
    }
  }

  @Override
  protected StandardSession getNewSession() {
    return new SharedSession(this);
  }

  @Override
  public void add(Session session) {
    // The request context holds and saves the session, so it is not added to the inherited map.
    RequestContext requestContext = SessionValve.CURRENT_CONTEXT.get();
    if (requestContext != null) {
      requestContext.hasCreatedSession = true;
    }
  }

  @Override
  public Session findSession(String id) {
    RequestContext requestContext = SessionValve.CURRENT_CONTEXT.get();
    return requestContext != null && requestContext.manager == this
        ? requestContext.findSession(id)
        : null;
  }

  @Override
  public void processExpires() {
    super.processExpires();
    long now = System.currentTimeMillis();
    for (Map.Entry<String, ExpiryCheck> entry : expiryChecks.entrySet()) {
      ExpiryCheck expiryCheck = entry.getValue();
      if (expiryCheck.deadline > now) {
        continue;
      }
      try {
        Map<String, byte[]> liveFields =
            removeExpiredRecords(expiryCheck.store).get(entry.getKey());
        expiryChecks.remove(entry.getKey(), expiryCheck);
        if (liveFields != null) {
          scheduleExpiryCheck(entry.getKey(), expiryCheck.store, liveFields);
        }
      } catch (IOException | RuntimeException e) {
        if (!(e instanceof ApiClient.StatusException
            && ((ApiClient.StatusException) e).status == 401)) {
          log.warn("sessiongate: cannot check for expired sessions: " + e);
          return;
        }
        expiryChecks.remove(entry.getKey(), expiryCheck);
      }
    }
  }

  BlobStore createStore(String handle) throws IOException {
    return new BlobStore(api, getContext().getPath(), handle);
  }

  void scheduleExpiryCheck(String key, BlobStore store, Map<String, byte[]> fields) {
    long deadline = SharedSession.getDeadline(fields);
    if (deadline == Long.MAX_VALUE) {
      expiryChecks.remove(key);
    } else {
      expiryChecks.put(key, new ExpiryCheck(store, deadline));
    }
  }

  /** Removes the expired sessions, notifies their listeners, and returns the remaining records. */
  Records removeExpiredRecords(BlobStore store) throws IOException {
    return store.removeExpiredRecords(
        expiredRecords ->
            expiredRecords.forEach(
                (key, fields) -> {
                  if (SharedSession.isSessionRecord(fields)) {
                    new SharedSession(this).restore(key, fields).expire();
                  }
                }));
  }

  /** Moves a session from {@code SESSIONS.ser} to the store, unless another server already has. */
  void takeOverSession(String id, BlobStore store) throws IOException {
    SharedSession localSession = (SharedSession) sessions.get(id);
    if (localSession == null) {
      return;
    }
    // Parallel requests wait here, and then find the session in the store.
    synchronized (localSession) {
      if (sessions.containsKey(id)
          && localSession.isValid()
          && !store.readRecords().containsKey(id)
          && store.recordTakeover(id, identifyUser(localSession).name)) {
        localSession.passivate();
        Records record = new Records();
        record.put(id, localSession.collectChanges());
        store.writeRecords(record);
      }
      sessions.remove(id);
    }
  }

  /**
   * Returns the session's user. Spring Security's authentication determines whether the login is
   * complete, whichever attribute supplies the name.
   */
  Identity identifyUser(SharedSession session) {
    if (session == null) {
      return Identity.ANONYMOUS;
    }
    Object user =
        userAttribute == null ? session.getPrincipal() : session.peekAttribute(userAttribute);
    boolean isSpringUser = SpringAuthentication.isContextOrAuthentication(user);
    try {
      SpringAuthentication authentication =
          SpringAuthentication.extractFrom(
              isSpringUser ? user : session.peekAttribute(SpringAuthentication.CONTEXT_ATTRIBUTE));
      if (authentication == null) {
        boolean requiresNoAuthorities =
            requiredAuthorities == null || requiredAuthorities.isEmpty();
        return isSpringUser
            ? Identity.ANONYMOUS
            : new Identity(getUserName(user), requiresNoAuthorities);
      }
      if (userAttribute == null ? user == null : isSpringUser && userProperty == null) {
        user = authentication.token;
      }
      return new Identity(getUserName(user), isCompleteLogin(authentication));
    } catch (ReflectiveOperationException | RuntimeException e) {
      warnOnce(
          "cannot read the session's user, so it is not reported to the proxy: "
              + e.getClass().getName());
      return Identity.ANONYMOUS;
    }
  }

  private boolean isCompleteLogin(SpringAuthentication authentication) {
    if (!authentication.isAuthenticated) {
      return false;
    }
    if (requiredAuthorities != null) {
      return authentication.authorities.containsAll(requiredAuthorities);
    }
    if (authentication.mayLackSecondFactor()) {
      warnOnce(
          "an authentication that may lack its second factor is not a proxy login; set"
              + " requiredAuthorities to the authorities of a complete login, or to \"\" for any");
      return false;
    }
    return true;
  }

  /** Returns null if {@code user} yields no name that is a valid header value. */
  private String getUserName(Object user) {
    if (userProperty != null) {
      user = getBeanProperty(user, userProperty);
    }
    if (user instanceof Principal) {
      user = ((Principal) user).getName();
    }
    if (user == null || user.toString().isEmpty()) {
      return null;
    }
    if (!(user instanceof CharSequence || user instanceof Number || user instanceof UUID)) {
      warnOnce("the user is a " + user.getClass().getName() + "; set userProperty to its name");
      return null;
    }
    // In a header, such a name would be trimmed to another user's, or inject a second header.
    String name = user.toString();
    if (!name.equals(name.trim())
        || name.chars().anyMatch(Character::isISOControl)
        || BlobStore.toBytes(name).length > MAX_USER_BYTES) {
      warnOnce("a user's name does not fit in a header, so the login is not reported to the proxy");
      return null;
    }
    return name;
  }

  private static Object getBeanProperty(Object bean, String path) {
    for (String name : path.split("\\.")) {
      bean = bean == null ? null : IntrospectionUtils.getProperty(bean, name);
    }
    return bean;
  }

  Object deserialize(byte[] bytes) throws IOException, ClassNotFoundException {
    try (ObjectInputStream in =
        new CustomObjectInputStream(
            new ByteArrayInputStream(bytes),
            getContext().getLoader().getClassLoader(),
            log,
            getSessionAttributeValueClassNamePattern(),
            getWarnOnSessionAttributeFilterFailure())) {
      return in.readObject();
    }
  }

  void warnOnce(String message) {
    if (loggedWarnings.size() < MAX_WARNINGS && loggedWarnings.add(message)) {
      log.warn("sessiongate: context [" + getContext().getName() + "]: " + message);
    }
  }
}
