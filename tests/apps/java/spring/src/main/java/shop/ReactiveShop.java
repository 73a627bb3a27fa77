package shop;

import java.security.Principal;
import java.time.Duration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnWebApplication;
import org.springframework.boot.autoconfigure.condition.ConditionalOnWebApplication.Type;
import org.springframework.context.annotation.Bean;
import org.springframework.security.config.Customizer;
import org.springframework.security.config.web.server.ServerHttpSecurity;
import org.springframework.security.core.userdetails.ReactiveUserDetailsService;
import org.springframework.security.web.server.SecurityWebFilterChain;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.RestController;
import org.springframework.web.server.WebSession;
import reactor.core.publisher.Mono;

/** The shop's login and pages on WebFlux. */
@RestController
@ConditionalOnWebApplication(type = Type.REACTIVE)
class ReactiveShop {
  @Bean
  SecurityWebFilterChain buildFilterChain(ServerHttpSecurity http) {
    return http.authorizeExchange(
            paths -> paths.pathMatchers("/account").authenticated().anyExchange().permitAll())
        .formLogin(Customizer.withDefaults())
        .build();
  }

  @Bean
  ReactiveUserDetailsService createUserService() {
    return name -> Mono.just(Shop.loadUser(name));
  }

  @GetMapping("/account")
  String getUserName(Principal user) {
    return user.getName();
  }

  @GetMapping("/fill")
  void fillSession(WebSession session) {
    session.getAttributes().putAll(Pages.ATTRIBUTES);
  }

  @GetMapping("/set")
  void setAttribute(WebSession session, String name, String value) {
    session.getAttributes().compute(name, (key, previous) -> value);
  }

  @GetMapping("/idle")
  void setIdleTimeout(WebSession session, int seconds) {
    session.setMaxIdleTime(Duration.ofSeconds(seconds));
  }

  @GetMapping("/read")
  String getTheme(WebSession session) {
    return session.getAttributeOrDefault("theme", "null");
  }
}
