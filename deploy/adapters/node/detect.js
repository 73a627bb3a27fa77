"use strict";

/** Where Passport stores the result of `serializeUser`. */
const PASSPORT_PATH = ["passport", "user"];
/** The fields that identify a user object, in order of preference. */
const ID_FIELDS = ["id", "_id", "sub", "oid", "nameID", "uid", "userId", "user_id", "username", "email"];
/** The session API's limit on the length of a user name. */
const MAX_USER_BYTES = 512;

/**
 * @param {unknown} session
 * @param {string[]} path
 * @returns {unknown}
 */
const getAtPath = (session, path) => path.reduce((parent, segment) => parent?.[segment], session);

/**
 * Returns the name of a serialized user, which is a string, a number, or an object or its JSON text.
 *
 * @param {unknown} serialized
 * @returns {string | null}
 */
function getUserName(serialized) {
  // Round-trip through JSON, so that a model object has the same name before and after a save.
  let value = JSON.parse(JSON.stringify(serialized) ?? "null");
  if (typeof value === "string" && value.startsWith("{")) {
    try {
      value = JSON.parse(value);
    } catch {
      // Not JSON: the value is a name that starts with a brace.
    }
  }
  const candidates = [value, ...ID_FIELDS.map((field) => value?.[field])];
  const id = candidates.find((candidate) => typeof candidate === "number" || (candidate && typeof candidate === "string"));
  const name = String(id ?? "").toWellFormed();
  return name && Buffer.byteLength(name) <= MAX_USER_BYTES ? name : null;
}

module.exports = { MAX_USER_BYTES, PASSPORT_PATH, getAtPath, getUserName };
