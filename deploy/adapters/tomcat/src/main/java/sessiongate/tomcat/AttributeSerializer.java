package sessiongate.tomcat;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.ObjectOutputStream;
import java.lang.reflect.Field;

/** Java serialization that omits the password in a realm's principal. */
final class AttributeSerializer extends ObjectOutputStream {
  private static final String PRINCIPAL_CLASS_NAME =
      "org.apache.catalina.realm.GenericPrincipal$SerializablePrincipal";

  private AttributeSerializer(ByteArrayOutputStream bytes) throws IOException {
    super(bytes);
    enableReplaceObject(true);
  }

  static byte[] serialize(Object value) throws IOException {
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    try (AttributeSerializer out = new AttributeSerializer(bytes)) {
      out.writeObject(value);
    }
    return bytes.toByteArray();
  }

  /**
   * Tomcat 9's database and LDAP realms keep the plaintext password in the principal. {@code value}
   * is a serialization proxy, so clearing the field does not affect the original.
   */
  @Override
  protected Object replaceObject(Object value) throws IOException {
    if (value != null && value.getClass().getName().equals(PRINCIPAL_CLASS_NAME)) {
      try {
        Field password = value.getClass().getDeclaredField("password");
        password.setAccessible(true);
        password.set(value, null);
      } catch (NoSuchFieldException sinceTomcat10) {
        return value;
      } catch (IllegalAccessException e) {
        throw new IOException(e);
      }
    }
    return value;
  }
}
