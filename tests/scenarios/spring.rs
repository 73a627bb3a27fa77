//! Spring routes, on records in the JSON serializer's format. `tests/apps` runs the real Spring.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::{
    Backend, HttpMessage, ProxyProcess, RedisServer, TempDirectory, build_binary_command, get, stderr_text,
    wait_until,
};

const SESSION_ID: &str = "0b9d3c1e-6f0a-4a57-9d52-6f3c1f0e7a11";
const EXPIRED_FIELD: &str =
    "sessionAttr:org.springframework.session.security.SpringSessionBackedSessionInformation.EXPIRED";
const PASSWORD_TOKEN: &str =
    "org.springframework.security.authentication.UsernamePasswordAuthenticationToken";

struct SpringEnvironment {
    proxy: ProxyProcess,
    redis: RedisServer,
    key: String,
    _backend: Backend,
}

impl SpringEnvironment {
    fn start(routes: &str) -> Self {
        let (redis, backend) = (RedisServer::start(), Backend::start_echo("a"));
        let settings = format!("[store]\nurl = {:?}\ntimeout = '10s'\n{routes}", redis.url());
        let proxy = ProxyProcess::start_with_backends(&[&backend], &settings);
        Self { proxy, redis, key: format!("spring:session:sessions:{SESSION_ID}"), _backend: backend }
    }

    /// The session is due for a touch, and has 10 of its 30 minutes left.
    fn store_session(&self, authentication: Value) {
        let last_accessed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() - 1_200_000;
        for (field, value) in [
            ("lastAccessedTime", last_accessed.to_string()),
            ("maxInactiveInterval", "1800".into()),
            ("sessionAttr:SPRING_SECURITY_CONTEXT", json!({"authentication": authentication}).to_string()),
        ] {
            self.redis.run_command::<()>(&["HSET", &self.key, field, &value]);
        }
        self.redis.run_command::<()>(&["EXPIRE", &self.key, "600"]);
    }

    fn send_request(&self, path: &str) -> HttpMessage {
        get(path).cookie(&format!("SESSION={}", BASE64_STANDARD.encode(SESSION_ID))).send_to(&self.proxy)
    }

    fn get_ttl(&self) -> u64 {
        self.redis.run_command(&["TTL", &self.key])
    }
}

fn build_authorities(names: &[&str]) -> Value {
    let authorities: Vec<_> = names.iter().map(|name| json!({"authority": name})).collect();
    json!(["java.util.Collections$UnmodifiableRandomAccessList", authorities])
}

fn build_authentication(authorities: Value) -> Value {
    json!({"@class": PASSWORD_TOKEN, "authenticated": true, "principal": "ada", "authorities": authorities})
}

#[test]
fn session_marked_expired_between_read_and_touch_is_not_extended() {
    let env = SpringEnvironment::start("[[routes]]\nsession = 'require'\nspring = {}");
    let authentication = build_authentication(build_authorities(&["ROLE_USER"]));
    env.store_session(authentication.clone());
    env.send_request("/").assert_status(200);
    assert!(env.get_ttl() > 600, "a live session is extended");

    env.store_session(authentication);
    let read_count = env.redis.get_hgetall_count();
    // Reads are not paused, and writes resume in arrival order.
    env.redis.run_command::<()>(&["CLIENT", "PAUSE", "30000", "WRITE"]);
    std::thread::scope(|scope| {
        scope.spawn(|| env.redis.run_command::<()>(&["HSET", &env.key, EXPIRED_FIELD, "true"]));
        wait_until("the HSET to be queued", || {
            env.redis.run_command::<String>(&["CLIENT", "LIST"]).contains("cmd=hset")
        });
        scope.spawn(|| env.send_request("/").assert_status(200));
        wait_until("the proxy's read", || env.redis.get_hgetall_count() > read_count);
        env.redis.run_command::<()>(&["CLIENT", "UNPAUSE"]);
    });
    assert!(env.get_ttl() <= 600);
    env.send_request("/").assert_status(401);
}

#[test]
fn ambiguous_path_does_not_bypass_required_authorities() {
    let env = SpringEnvironment::start(
        "[[routes]]\nsession = 'require'\nspring.required_authorities = 'FACTOR_PASSWORD'\n\
         [[routes]]\npath = '/admin'\nsession = 'require'\n\
         spring.required_authorities = ['FACTOR_PASSWORD', 'FACTOR_OTT']",
    );
    env.store_session(build_authentication(build_authorities(&["FACTOR_PASSWORD"])));
    env.send_request("/page").assert_status(200);
    env.send_request("/admin").assert_status(401);
    for path in ["/page/../admin", "/%61dmin", "/ADMIN", "/admin;x"] {
        assert_eq!(env.send_request(path).status(), 400, "{path}");
    }
}

#[test]
fn unreadable_authorities_are_not_authenticated() {
    let env = SpringEnvironment::start("[[routes]]\nsession = 'require'\nspring = {}");
    env.store_session(build_authentication(json!({"@class": "shop.Grants"})));
    env.send_request("/").assert_status(401);
    env.proxy.wait_for_log_line("spring.required_authorities");
}

#[test]
fn only_spring_classes_are_authenticated_without_the_authenticated_flag() {
    let env = SpringEnvironment::start("[[routes]]\nsession = 'lazy'\nspring = {}");
    let authorities = build_authorities(&["FACTOR_PASSWORD", "FACTOR_WEBAUTHN"]);
    let passkey_class = "org.springframework.security.web.webauthn.authentication.WebAuthnAuthentication";
    env.store_session(
        json!({"@class": passkey_class, "principal": {"name": "ada"}, "authorities": authorities}),
    );
    assert_eq!(env.send_request("/").session_user().as_deref(), Some("ada"));
    env.store_session(json!({"@class": "shop.PendingLogin", "principal": "ada", "authorities": authorities}));
    assert_eq!(env.send_request("/").session_user(), None);
}

#[test]
fn cookie_cannot_address_the_expirations_key() {
    let env = SpringEnvironment::start("[[routes]]\nsession = 'require'\nspring = {}");
    env.redis.run_command::<()>(&["ZADD", "spring:session:sessions:expirations", "1", SESSION_ID]);
    for value in ["expirations".into(), BASE64_STANDARD.encode("expirations")] {
        get("/").cookie(&format!("SESSION={value}")).send_to(&env.proxy).assert_status(401);
    }
}

#[test]
fn empty_authority_name_is_a_config_error() {
    let directory = TempDirectory::new();
    let config = "store.url = 'redis://127.0.0.1'\nupstreams.app.servers = ['http://127.0.0.1:3000']\n\
                  [[routes]]\nspring.required_authorities = ['']";
    let file = directory.write_file("sessiongate.toml", config);
    let output = build_binary_command(&directory).args(["check", "--config"]).arg(file).output().unwrap();
    assert!(!output.status.success());
    assert!(stderr_text(&output).contains("required_authorities: expected the name of an authority"));
}
