package shop;

import org.springframework.beans.factory.ObjectProvider;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.boot.autoconfigure.condition.ConditionalOnBooleanProperty;
import org.springframework.boot.autoconfigure.condition.ConditionalOnWebApplication;
import org.springframework.boot.autoconfigure.condition.ConditionalOnWebApplication.Type;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.security.config.Customizer;
import org.springframework.security.config.annotation.authorization.EnableMultiFactorAuthentication;
import org.springframework.security.config.annotation.web.builders.HttpSecurity;
import org.springframework.security.core.userdetails.UserDetailsService;
import org.springframework.security.web.SecurityFilterChain;
import org.springframework.session.data.redis.RedisIndexedSessionRepository;
import org.springframework.session.security.SpringSessionBackedSessionRegistry;

/** {@code /account} needs any login, and {@code /payments} a password and a one-time token. */
@Configuration
@ConditionalOnWebApplication(type = Type.SERVLET)
class ServletSecurity {
  /** Makes a second login add its factor to the first one's. */
  @Configuration
  @ConditionalOnBooleanProperty("shop.second-factor")
  @EnableMultiFactorAuthentication(authorities = {})
  static class MultiFactor {}

  @Bean
  SecurityFilterChain buildFilterChain(
      HttpSecurity http,
      ObjectProvider<RedisIndexedSessionRepository> indexedRepository,
      @Value("${shop.second-factor:false}") boolean hasSecondFactor) {
    http.authorizeHttpRequests(
            paths ->
                paths
                    .requestMatchers("/account")
                    .authenticated()
                    .requestMatchers("/payments")
                    .hasAllAuthorities("FACTOR_PASSWORD", "FACTOR_OTT")
                    .anyRequest()
                    .permitAll())
        .formLogin(Customizer.withDefaults());
    if (hasSecondFactor) {
      // Return the token in the response instead of sending an email.
      http.oneTimeTokenLogin(
              login ->
                  login.tokenGenerationSuccessHandler(
                      (request, response, token) ->
                          response.getWriter().print(token.getTokenValue())))
          .rememberMe(Customizer.withDefaults());
    }
    indexedRepository.ifAvailable(repository -> limitSessions(http, repository));
    return http.build();
  }

  /** A login as the user {@code single} ends that user's other session. */
  private static void limitSessions(HttpSecurity http, RedisIndexedSessionRepository repository) {
    http.sessionManagement(
        sessions ->
            sessions.sessionConcurrency(
                concurrency ->
                    concurrency
                        .maximumSessions(user -> user.getName().equals("single") ? 1 : -1)
                        .sessionRegistry(new SpringSessionBackedSessionRegistry<>(repository))));
  }

  @Bean
  UserDetailsService createUserService() {
    return Shop::loadUser;
  }
}
