package shop;

import jakarta.servlet.http.HttpSession;
import java.io.Serializable;
import java.security.Principal;
import java.util.Map;
import org.springframework.boot.autoconfigure.condition.ConditionalOnWebApplication;
import org.springframework.boot.autoconfigure.condition.ConditionalOnWebApplication.Type;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.RestController;

@RestController
@ConditionalOnWebApplication(type = Type.SERVLET)
class Pages {
  static final Map<String, Object> ATTRIBUTES =
      Map.of(
          "theme",
          "dark",
          "greeting",
          "Grüße, 世界 😀 \"\0\r\n",
          "visits",
          -7,
          "account",
          9_007_199_254_740_993L,
          "small",
          5L,
          "member",
          true,
          "ratio",
          0.25,
          "cart",
          new Cart());

  /** An attribute that is not a scalar, so the proxy does not forward it. */
  public static class Cart implements Serializable {
    private static final long serialVersionUID = 1;
    public String item = "sku-7";
  }

  @GetMapping({"/account", "/payments"})
  String getUserName(Principal user) {
    return user.getName();
  }

  @GetMapping("/fill")
  void fillSession(HttpSession session) {
    ATTRIBUTES.forEach(session::setAttribute);
  }

  @GetMapping("/set")
  void setAttribute(HttpSession session, String name, String value) {
    session.setAttribute(name, value);
  }

  @GetMapping("/idle")
  void setIdleTimeout(HttpSession session, int seconds) {
    session.setMaxInactiveInterval(seconds);
  }

  @GetMapping("/none")
  String respondWithoutSession() {
    return "none";
  }

  @GetMapping("/read")
  String getTheme(HttpSession session) {
    return String.valueOf(session.getAttribute("theme"));
  }

  @GetMapping("/write")
  String incrementVisits(HttpSession session) {
    Integer previousVisits = (Integer) session.getAttribute("visits");
    int visits = previousVisits == null ? 1 : previousVisits + 1;
    session.setAttribute("visits", visits);
    return String.valueOf(visits);
  }
}
