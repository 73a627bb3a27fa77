package sessiongate.tomcat;

import static org.apache.catalina.authenticator.Constants.FORM_REQUEST_NOTE;
import static org.apache.catalina.authenticator.Constants.SESSION_ID_NOTE;
import static sessiongate.tomcat.BlobStore.toBytes;
import static sessiongate.tomcat.BlobStore.toText;

import java.io.IOException;
import java.io.ObjectStreamException;
import java.security.Principal;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.catalina.session.StandardSession;

/** One request's copy of a session, which tracks its changes against the stored record. */
@SuppressWarnings("serial") // Never serialized as a whole.
final class SharedSession extends StandardSession {
  static final String LAST_ACCESS_FIELD = "seen";
  private static final String ATTRIBUTE_PREFIX = "attribute.";
  private static final byte[] UNKNOWN_SNAPSHOT = {};

  private final SessiongateManager sessionManager;

  /** The session's first id. It is constant, so an id change loses no parallel request's write. */
  String recordKey;

  /** The record as this request last read or wrote it. */
  final Map<String, byte[]> storedFields = new HashMap<>();

  /**
   * The serialized form of each attribute when the app first accessed it, to detect in-place
   * changes. The stored bytes are not enough: a HashMap, for example, serializes differently after
   * a round trip.
   */
  private final Map<String, byte[]> attributeSnapshots = new ConcurrentHashMap<>();

  private Object storedPrincipal;
  private Object storedLoginRequest;

  SharedSession(SessiongateManager sessionManager) {
    super(sessionManager);
    this.sessionManager = sessionManager;
  }

  /** Returns the record's expiry time, in epoch milliseconds. */
  static long getDeadline(Map<String, byte[]> fields) {
    long timeoutSeconds = parseLongField(fields, "timeout");
    return timeoutSeconds <= 0
        ? Long.MAX_VALUE
        : parseLongField(fields, LAST_ACCESS_FIELD)
            + timeoutSeconds * 1000
            + getTouchIntervalMillis(timeoutSeconds);
  }

  /** Only the first write has "created", so a late write cannot revive an invalidated session. */
  static boolean isSessionRecord(Map<String, byte[]> fields) {
    return fields.containsKey("created");
  }

  static boolean isExpiredRecord(String recordKey, Map<String, byte[]> fields) {
    return !recordKey.equals(RequestContext.CONTEXT_RECORD_KEY)
        && (!isSessionRecord(fields) || getDeadline(fields) <= System.currentTimeMillis());
  }

  private static long getTouchIntervalMillis(long timeoutSeconds) {
    return timeoutSeconds <= 0 ? 60_000 : Math.min(60_000, timeoutSeconds * 100);
  }

  private static long parseLongField(Map<String, byte[]> fields, String name) {
    return fields.containsKey(name) ? Long.parseLong(toText(fields.get(name))) : 0;
  }

  /** Initializes this session from a stored record. Only activation listeners are notified. */
  SharedSession restore(String recordKey, Map<String, byte[]> fields) {
    this.recordKey = recordKey;
    storedFields.putAll(fields);
    id = toText(fields.get("id"));
    creationTime = parseLongField(fields, "created");
    lastAccessedTime = parseLongField(fields, LAST_ACCESS_FIELD);
    thisAccessedTime = System.currentTimeMillis();
    maxInactiveInterval = (int) parseLongField(fields, "timeout");
    isValid = true;
    authType = toText(fields.get("auth-type"));
    storedPrincipal = principal = (Principal) deserializeField("principal");
    storedLoginRequest = deserializeField("login-request");
    putIfPresent(notes, FORM_REQUEST_NOTE, storedLoginRequest);
    putIfPresent(notes, SESSION_ID_NOTE, toText(fields.get("login-id")));
    for (String field : fields.keySet()) {
      if (field.startsWith(ATTRIBUTE_PREFIX)) {
        putIfPresent(
            attributes, field.substring(ATTRIBUTE_PREFIX.length()), deserializeField(field));
      }
    }
    activate();
    return this;
  }

  /** Returns the fields to write, with null for those to remove. */
  Map<String, byte[]> collectChanges() throws IOException {
    Map<String, byte[]> fields = new HashMap<>();
    if (recordKey == null) {
      recordKey = id;
    }
    if (storedFields.isEmpty()) {
      attributes.keySet().forEach(name -> attributeSnapshots.put(name, UNKNOWN_SNAPSHOT));
    }
    fields.put("id", toBytes(id));
    fields.put("created", toBytes(creationTime));
    fields.put("timeout", toBytes(maxInactiveInterval));
    fields.put("auth-type", toBytes(authType));
    fields.put("login-id", toBytes(getNote(SESSION_ID_NOTE)));
    if (principal != storedPrincipal) {
      fields.put("principal", serializeField("principal", principal));
    }
    if (getNote(FORM_REQUEST_NOTE) != storedLoginRequest) {
      fields.put("login-request", serializeField("login-request", getNote(FORM_REQUEST_NOTE)));
    }
    for (Map.Entry<String, byte[]> snapshot : attributeSnapshots.entrySet()) {
      String name = snapshot.getKey();
      Object value = attributes.get(name);
      byte[] serialized =
          value == null || exclude(name, value)
              ? null
              : serializeField(ATTRIBUTE_PREFIX + name, value);
      if (!Arrays.equals(serialized, snapshot.getValue())) {
        fields.put(ATTRIBUTE_PREFIX + name, serialized);
        snapshot.setValue(UNKNOWN_SNAPSHOT);
      }
    }
    fields
        .entrySet()
        .removeIf(field -> Arrays.equals(field.getValue(), storedFields.get(field.getKey())));
    long now = System.currentTimeMillis();
    if (!fields.isEmpty()
        || now - parseLongField(storedFields, LAST_ACCESS_FIELD)
            >= getTouchIntervalMillis(maxInactiveInterval)) {
      fields.put(LAST_ACCESS_FIELD, toBytes(now));
    }
    return fields;
  }

  void markWritten(Map<String, byte[]> changes) {
    storedFields.putAll(changes);
    storedFields.values().removeIf(value -> value == null);
    storedPrincipal = principal;
    storedLoginRequest = getNote(FORM_REQUEST_NOTE);
  }

  /** Returns an attribute without taking a snapshot. The caller must not modify it. */
  Object peekAttribute(String name) {
    return attributes.get(name);
  }

  @Override
  public Object getAttribute(String name) {
    Object value = super.getAttribute(name);
    if (value != null && !attributeSnapshots.containsKey(name)) {
      try {
        attributeSnapshots.putIfAbsent(name, AttributeSerializer.serialize(value));
      } catch (IOException reportedWhenSaved) {
        attributeSnapshots.put(name, UNKNOWN_SNAPSHOT);
      }
    }
    return value;
  }

  @Override
  public void setAttribute(String name, Object value, boolean notify) {
    super.setAttribute(name, value, notify);
    attributeSnapshots.putIfAbsent(name, UNKNOWN_SNAPSHOT);
  }

  @Override
  protected void removeAttributeInternal(String name, boolean notify) {
    if (name != null) {
      attributeSnapshots.putIfAbsent(name, UNKNOWN_SNAPSHOT);
    }
    super.removeAttributeInternal(name, notify);
  }

  /**
   * Returns null for a field that this server cannot deserialize. It stays stored for other
   * servers.
   */
  private Object deserializeField(String field) {
    try {
      return storedFields.containsKey(field)
          ? sessionManager.deserialize(storedFields.get(field))
          : null;
    } catch (IOException | ClassNotFoundException e) {
      sessionManager.warnOnce(
          quoteForLog(field) + " cannot be read, so the app does not see it: " + e);
      return null;
    }
  }

  private byte[] serializeField(String field, Object value) throws IOException {
    try {
      return value == null ? null : AttributeSerializer.serialize(value);
    } catch (ObjectStreamException e) {
      sessionManager.warnOnce(
          quoteForLog(field) + " cannot be serialized, so it lasts for one request: " + e);
      return null;
    }
  }

  private static String quoteForLog(String field) {
    return '"' + field.replaceAll("\\p{Cc}", "?") + '"';
  }

  private static void putIfPresent(Map<String, Object> map, String name, Object value) {
    if (value != null) {
      map.put(name, value);
    }
  }
}
