package sessiongate.tomcat;

/** A session's user, and whether that user's login is complete. */
final class Identity {
  static final Identity ANONYMOUS = new Identity(null, false);

  /** The user under whom the session is listed and revoked, or null. */
  final String name;

  private final boolean isLoggedIn;

  Identity(String name, boolean isLoggedIn) {
    this.name = name;
    this.isLoggedIn = isLoggedIn;
  }

  /** The user who satisfies {@code session = "require"}, or null. */
  String getLoggedInUser() {
    return isLoggedIn ? name : null;
  }

  /** The user whose login is incomplete, or null. */
  String getPendingUser() {
    return isLoggedIn ? null : name;
  }
}
