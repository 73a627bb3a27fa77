package sessiongate.tomcat;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedInputStream;
import java.io.ByteArrayOutputStream;
import java.io.DataInputStream;
import java.io.EOFException;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.net.SocketException;
import java.net.URI;
import java.util.Deque;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentLinkedDeque;
import javax.net.ssl.SSLException;
import javax.net.ssl.SSLParameters;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.SSLSocketFactory;

/** Calls {@code /v1/session} on pooled sockets, because Java 8's HTTP client cannot send PATCH. */
final class ApiClient {
  private static final int CONNECT_TIMEOUT_MS = 2_000;
  private static final int READ_TIMEOUT_MS = 10_000;

  private final URI baseUrl;
  private final Deque<Connection> idleConnections = new ConcurrentLinkedDeque<>();

  static final class ApiResponse {
    int status;
    String body;
    final Map<String, String> headers = new TreeMap<>(String.CASE_INSENSITIVE_ORDER);
  }

  /** The session API returned a status other than 2xx. */
  static final class StatusException extends IOException {
    private static final long serialVersionUID = 1;
    final int status;

    StatusException(ApiResponse response) {
      super("the session API returned status " + response.status + ": " + response.body);
      status = response.status;
    }
  }

  ApiClient(String baseUrl) {
    this.baseUrl = URI.create(baseUrl.replaceAll("/+$", ""));
    if (!baseUrl.matches("https?://.+") || this.baseUrl.getRawAuthority() == null) {
      throw new IllegalArgumentException("expected an http:// or https:// URL with a host");
    }
  }

  /** Both {@code path} and {@code json} are ASCII. */
  ApiResponse sendRequest(String handle, String method, String path, String json)
      throws IOException {
    String request =
        (method + " " + baseUrl.getRawPath() + "/v1/session" + path + " HTTP/1.1\r\n")
            + ("Host: " + baseUrl.getRawAuthority() + "\r\n")
            + ("Authorization: Bearer " + handle + "\r\n")
            + ("Content-Type: application/json\r\nContent-Length: " + json.length() + "\r\n\r\n")
            + json;
    ApiResponse response = sendWithRetry(request.getBytes(ISO_8859_1));
    if (response.status / 100 != 2) {
      throw new StatusException(response);
    }
    return response;
  }

  private ApiResponse sendWithRetry(byte[] request) throws IOException {
    Connection pooledConnection = idleConnections.pollFirst();
    if (pooledConnection != null) {
      try {
        return pooledConnection.roundTrip(request);
      } catch (EOFException | SocketException | SSLException closedWhileIdle) {
        close(); // The other pooled connections have been idle even longer.
      }
    }
    return new Connection().roundTrip(request);
  }

  void close() throws IOException {
    for (Connection connection; (connection = idleConnections.pollFirst()) != null; ) {
      connection.socket.close();
    }
  }

  private final class Connection {
    private Socket socket = new Socket();
    private final DataInputStream input;

    Connection() throws IOException {
      boolean isTls = baseUrl.getScheme().equals("https");
      // URL accepts the underscores of container names, which URI does not.
      String host = baseUrl.toURL().getHost();
      int port = baseUrl.toURL().getPort() < 0 ? (isTls ? 443 : 80) : baseUrl.toURL().getPort();
      socket.connect(new InetSocketAddress(host, port), CONNECT_TIMEOUT_MS);
      socket.setSoTimeout(READ_TIMEOUT_MS);
      socket.setTcpNoDelay(true);
      if (isTls) {
        SSLSocketFactory factory = (SSLSocketFactory) SSLSocketFactory.getDefault();
        SSLSocket tlsSocket = (SSLSocket) factory.createSocket(socket, host, port, true);
        SSLParameters parameters = tlsSocket.getSSLParameters();
        parameters.setEndpointIdentificationAlgorithm("HTTPS");
        tlsSocket.setSSLParameters(parameters);
        socket = tlsSocket;
      }
      input = new DataInputStream(new BufferedInputStream(socket.getInputStream()));
    }

    ApiResponse roundTrip(byte[] request) throws IOException {
      ApiResponse response = new ApiResponse();
      try {
        socket.getOutputStream().write(request);
        response.status = Integer.parseInt(readLine().split(" ")[1]);
        for (String line; !(line = readLine()).isEmpty(); ) {
          String[] field = line.split(":", 2);
          response.headers.put(field[0], field[1].trim());
        }
        response.body = response.status == 204 ? "" : new String(readBody(response.headers), UTF_8);
      } catch (IOException | RuntimeException e) {
        socket.close();
        throw e;
      }
      idleConnections.addFirst(this);
      return response;
    }

    private byte[] readBody(Map<String, String> headers) throws IOException {
      if (!headers.containsKey("Transfer-Encoding")) {
        return readBytes(Integer.parseInt(headers.get("Content-Length")));
      }
      ByteArrayOutputStream body = new ByteArrayOutputStream();
      for (int chunkSize = -1; chunkSize != 0; readLine()) {
        chunkSize = Integer.parseInt(readLine(), 16);
        body.write(readBytes(chunkSize));
      }
      return body.toByteArray();
    }

    private byte[] readBytes(int byteCount) throws IOException {
      byte[] bytes = new byte[byteCount];
      input.readFully(bytes);
      return bytes;
    }

    private String readLine() throws IOException {
      StringBuilder line = new StringBuilder();
      for (int nextByte; (nextByte = input.readUnsignedByte()) != '\n'; ) {
        line.append((char) nextByte);
      }
      return line.toString().trim();
    }
  }
}
