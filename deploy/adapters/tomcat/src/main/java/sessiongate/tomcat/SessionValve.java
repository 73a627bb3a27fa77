package sessiongate.tomcat;

import java.io.IOException;
import java.lang.reflect.Field;
import java.util.Arrays;
import org.apache.catalina.Context;
import org.apache.catalina.Pipeline;
import org.apache.catalina.connector.Request;
import org.apache.catalina.connector.Response;
import org.apache.catalina.valves.ValveBase;
import org.apache.coyote.ActionCode;
import org.apache.coyote.ActionHook;

/**
 * Runs a {@link RequestContext} around each request. It is in the host's pipeline, because request
 * listeners and error pages use the session outside the context's.
 */
public final class SessionValve extends ValveBase {
  static final ThreadLocal<RequestContext> CURRENT_CONTEXT = new ThreadLocal<>();
  private static final String CONTEXT_NOTE = RequestContext.class.getName();
  private static final Field HOOK_FIELD = findHookField();

  private SessionValve() {
    super(true);
  }

  static synchronized void install(Pipeline hostPipeline) {
    if (Arrays.stream(hostPipeline.getValves()).noneMatch(SessionValve.class::isInstance)) {
      SessionValve valve = new SessionValve();
      valve.setNext(hostPipeline.getBasic()); // Other contexts may be serving already.
      hostPipeline.addValve(valve);
    }
  }

  @Override
  public void invoke(Request request, Response response) throws IOException {
    Context context = request.getContext();
    if (context == null || !(context.getManager() instanceof SessiongateManager)) {
      invokeNextValve(request, response);
      return;
    }
    // An async dispatch or a rewrite invokes this valve again for the same request.
    RequestContext requestContext = (RequestContext) request.getNote(CONTEXT_NOTE);
    boolean isFirstDispatch = requestContext == null;
    if (isFirstDispatch) {
      requestContext = new RequestContext((SessiongateManager) context.getManager(), request);
      request.setNote(CONTEXT_NOTE, requestContext);
      ResponseHook.install(request);
    }
    RequestContext outerContext = CURRENT_CONTEXT.get();
    CURRENT_CONTEXT.set(requestContext);
    try {
      if (!isFirstDispatch || requestContext.loadSession()) {
        invokeNextValve(request, response);
      }
    } finally {
      requestContext.saveSession(outerContext == null && !request.isAsync());
      CURRENT_CONTEXT.set(outerContext);
    }
  }

  private void invokeNextValve(Request request, Response response) throws IOException {
    try {
      getNext().invoke(request, response);
    } catch (IOException | RuntimeException e) {
      throw e;
    } catch (Exception e) {
      // ServletException, which is in javax on Tomcat 9 and in jakarta on Tomcat 10.
      throw new IllegalStateException(e);
    }
  }

  private static Field findHookField() {
    try {
      Field hook = org.apache.coyote.Response.class.getDeclaredField("hook");
      hook.setAccessible(true);
      return hook;
    } catch (NoSuchFieldException e) {
      throw new IllegalStateException(
          "sessiongate does not support this version of Tomcat: coyote.Response has no hook field",
          e);
    }
  }

  /**
   * Notifies the {@link RequestContext} before the response is committed and before it is closed,
   * for which Tomcat has no public event. The hook stays on the pooled response, and only delegates
   * if the request has no such context.
   */
  private static final class ResponseHook implements ActionHook {
    private final ActionHook delegate;
    private final Request request;

    private ResponseHook(ActionHook delegate, Request request) {
      this.delegate = delegate;
      this.request = request;
    }

    static void install(Request request) {
      org.apache.coyote.Response response = request.getResponse().getCoyoteResponse();
      try {
        ActionHook delegate = (ActionHook) HOOK_FIELD.get(response);
        if (!(delegate instanceof ResponseHook)) {
          HOOK_FIELD.set(response, new ResponseHook(delegate, request));
        }
      } catch (IllegalAccessException e) {
        throw new IllegalStateException(e);
      }
    }

    @Override
    public void action(ActionCode code, Object parameter) {
      if (code == ActionCode.COMMIT || code == ActionCode.CLOSE) {
        RequestContext requestContext = (RequestContext) request.getNote(CONTEXT_NOTE);
        if (requestContext != null) {
          requestContext.onBeforeHeaders();
          if (code == ActionCode.CLOSE) {
            requestContext.saveSession(false);
          }
        }
      }
      delegate.action(code, parameter);
    }
  }
}
