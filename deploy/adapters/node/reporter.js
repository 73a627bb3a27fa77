"use strict";

/**
 * Reports a detected user through the session API, for listing and revocation. This is not a login,
 * because the app may store its user before a second factor is checked.
 */
class UserReporter {
  #reportedUser;
  #sendUser;
  #findStoredUser;
  /** The app's session ids in which this request has seen a user. */
  #idsWithUser = new Set();
  /** Whether such a session has lost its user or was destroyed, and `flushRemoval` has yet to run. */
  isRemovalPending = false;

  /**
   * @param {string | null} reportedUser the proxy's value at the start of the request
   * @param {(user: string | null) => Promise<unknown>} sendUser
   * @param {() => Promise<string | null>} findStoredUser searches all of the browser's app sessions
   */
  constructor(reportedUser, sendUser, findStoredUser) {
    [this.#reportedUser, this.#sendUser, this.#findStoredUser] = [reportedUser, sendUser, findStoredUser];
  }

  /**
   * Reports `user` immediately. A removal is deferred to `flushRemoval`, so that a revocation cannot miss a
   * session between the two steps of `regenerate()`.
   *
   * @param {string} id
   * @param {string | null} user
   */
  async observeUser(id, user) {
    if (user === null) {
      this.isRemovalPending = this.#idsWithUser.delete(id) || this.isRemovalPending;
      return;
    }
    this.#idsWithUser.add(id);
    this.isRemovalPending = false;
    await this.#reportUser(user);
  }

  /** Applies a pending removal. Another app session of the same browser may still have a user. */
  async flushRemoval() {
    if (!this.isRemovalPending) return;
    this.isRemovalPending = false;
    await this.#reportUser(await this.#findStoredUser());
  }

  async #reportUser(user) {
    if (user !== this.#reportedUser) await this.#sendUser(user);
    this.#reportedUser = user;
  }
}

module.exports = { UserReporter };
