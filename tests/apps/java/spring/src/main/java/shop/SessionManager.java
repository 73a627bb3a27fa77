package shop;

import java.util.Map;
import org.apache.catalina.Manager;
import org.apache.tomcat.util.IntrospectionUtils;
import org.springframework.beans.BeanUtils;
import org.springframework.boot.autoconfigure.condition.ConditionalOnProperty;
import org.springframework.boot.context.properties.bind.Bindable;
import org.springframework.boot.context.properties.bind.Binder;
import org.springframework.boot.tomcat.TomcatContextCustomizer;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.core.env.Environment;
import org.springframework.util.ClassUtils;

/** Replaces {@code <Manager>} in context.xml, with {@code shop.manager.*} as its attributes. */
@Configuration
@ConditionalOnProperty("shop.manager.className")
class SessionManager {
  @Bean
  TomcatContextCustomizer installManager(Environment environment) {
    Map<String, String> attributes =
        Binder.get(environment)
            .bind("shop.manager", Bindable.mapOf(String.class, String.class))
            .get();
    Class<?> type = ClassUtils.resolveClassName(attributes.remove("className"), null);
    return context -> {
      Manager manager = BeanUtils.instantiateClass(type, Manager.class);
      attributes.forEach((name, value) -> IntrospectionUtils.setProperty(manager, name, value));
      context.setManager(manager);
    };
  }
}
