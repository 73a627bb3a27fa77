package shop;

import jakarta.servlet.Filter;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.util.Map;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.RequestHeader;
import org.springframework.web.bind.annotation.RestController;
import tools.jackson.databind.json.JsonMapper;

/** The beans that the benchmark adds to the Spring shop. */
@Configuration
class Bench {
  /** Returns 401 for a missing session. The shop would create one, which would hide the failure. */
  @Bean
  Filter rejectMissingSessions() {
    return (request, response, chain) -> {
      var http = (HttpServletRequest) request;
      String path = http.getRequestURI();
      if ((path.equals("/read") || path.equals("/write")) && http.getSession(false) == null) {
        ((HttpServletResponse) response).setStatus(401);
      } else {
        chain.doFilter(request, response);
      }
    };
  }
}

/** The shop's endpoints, implemented with the session headers. A missing session gives 500. */
@RestController
class SessionHeaderController {
  private final JsonMapper json = new JsonMapper();

  @GetMapping("/headers/set")
  void setAttribute(HttpServletResponse response, String name, String value) {
    response.setHeader("X-Session-Set", json.writeValueAsString(Map.of(name, value)));
  }

  @GetMapping("/headers/read")
  String readTheme(@RequestHeader("X-Session-Data") String data) {
    return json.readTree(data).required("theme").asString();
  }

  @GetMapping("/headers/write")
  String incrementVisits(HttpServletResponse response, @RequestHeader("X-Session-Data") String data) {
    var session = json.readTree(data);
    session.required("theme");
    response.setHeader("X-Session-Add", "{\"visits\":1}");
    return String.valueOf(session.path("visits").asInt(0) + 1);
  }
}
