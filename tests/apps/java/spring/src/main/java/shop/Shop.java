package shop;

import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.boot.autoconfigure.condition.ConditionalOnProperty;
import org.springframework.context.annotation.Bean;
import org.springframework.data.redis.serializer.JacksonJsonRedisSerializer;
import org.springframework.data.redis.serializer.RedisSerializer;
import org.springframework.security.core.userdetails.User;
import org.springframework.security.core.userdetails.UserDetails;
import org.springframework.security.jackson.SecurityJacksonModules;
import tools.jackson.databind.json.JsonMapper;
import tools.jackson.databind.jsontype.BasicPolymorphicTypeValidator;

/**
 * Configured by {@code spring.main.web-application-type} (servlet, reactive), {@code
 * spring.session.data.redis.repository-type} (default, indexed), {@code shop.serializer} (jdk,
 * json), {@code shop.second-factor} and {@code shop.manager.*}.
 */
@SpringBootApplication
public class Shop {
  public static void main(String[] args) {
    SpringApplication.run(Shop.class, args);
  }

  /** Accepts any name, so that tests can use special characters. */
  static UserDetails loadUser(String name) {
    return User.withUsername(name).password("{noop}secret").roles("USER").build();
  }

  @Bean
  @ConditionalOnProperty(name = "shop.serializer", havingValue = "json")
  RedisSerializer<Object> springSessionDefaultRedisSerializer() {
    var types =
        BasicPolymorphicTypeValidator.builder().allowIfSubType("shop.").allowIfSubType(Long.class);
    var modules = SecurityJacksonModules.getModules(getClass().getClassLoader(), types);
    var mapper = JsonMapper.builder().addModules(modules).build();
    return new JacksonJsonRedisSerializer<>(mapper, Object.class);
  }
}
