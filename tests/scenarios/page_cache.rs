//! The page cache, tested on two proxies in front of an origin server with configurable responses.

mod administration;
mod directives;
mod freshness;
mod header_spellings;
mod privacy;
mod ranges;
mod secret_urls;
mod sharing;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::support::*;

/// Echoes each request, so that a cached page shows which request produced it. The response has the
/// headers given to `set_response_headers`, and a `Number` header that counts the requests for its
/// target.
struct OriginServer {
    backend: Backend,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Response headers by target prefix. The last match applies.
    headers_by_prefix: Vec<(String, Vec<(String, String)>)>,
    request_counts: HashMap<String, usize>,
    is_paused: bool,
}

struct CacheEnvironment {
    proxies: [ProxyProcess; 2],
    origin: OriginServer,
    redis: Option<RedisServer>,
}

impl OriginServer {
    fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let handler_state = state.clone();
        let backend = Backend::start_with_handler(move |mut connection| {
            loop {
                let mut request = connection.read_message()?;
                let target = request.target().to_owned();
                let state = || handler_state.lock().unwrap();
                let number = *state()
                    .request_counts
                    .entry(target.clone())
                    .and_modify(|count| *count += 1)
                    .or_insert(1);
                let matching_headers =
                    state().headers_by_prefix.iter().rfind(|(start, _)| target.starts_with(start)).cloned();
                for (name, value) in matching_headers.unwrap_or_default().1 {
                    if name == "ETag" && request.header("if-none-match") == Some(&value) {
                        connection.try_send(
                            "HTTP/1.1 304 Not Modified\r\nCache-Control: max-age=60\r\nNews: yes\r\n\r\n",
                        )?;
                        return Ok(());
                    }
                    request
                        .headers
                        .push((if name == "Status" { name } else { format!("Reply-{name}") }, value));
                }
                request.headers.push(("Reply-Number".into(), number.to_string()));
                wait_until("the origin to be unpaused", || !state().is_paused);
                Backend::send_echo_response("app", &request, &mut connection)?;
            }
        });
        Self { backend, state }
    }

    fn set_response_headers(&self, prefix: &str, headers: &[(&str, &str)]) {
        let headers = headers.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        self.state.lock().unwrap().headers_by_prefix.push((prefix.into(), headers));
    }

    fn request_count(&self, target: &str) -> usize {
        self.state.lock().unwrap().request_counts.get(target).copied().unwrap_or(0)
    }

    fn set_paused(&self, is_paused: bool) {
        self.state.lock().unwrap().is_paused = is_paused;
    }
}

const MAX_AGE_60: (&str, &str) = ("Cache-Control", "max-age=60");

impl CacheEnvironment {
    /// `settings` is inserted at the top level of the config, and `cache_settings` into the `cache` table
    /// of the route `/`. The route `/own` has no cache.
    fn start(store_kind: StoreKind, settings: &str, cache_settings: &str) -> Self {
        let (url, redis) = store_kind.start_store();
        Self::start_with_store_url(&url, redis, settings, cache_settings)
    }

    fn start_with_store_url(
        url: &str,
        redis: Option<RedisServer>,
        settings: &str,
        cache_settings: &str,
    ) -> Self {
        let (directory, origin) = (TempDirectory::new(), OriginServer::start());
        origin.set_response_headers("/", &[MAX_AGE_60]);
        origin.set_response_headers("/own", &[]);
        let config = format!(
            "store.url = {url:?}\nstore.timeout = '10s'\nupstreams.app.servers = {:?}\n{settings}
             [[routes]]\npath = '/own'\n[[routes]]\ncache = {{ {cache_settings} }}",
            origin.backend.url()
        );
        let commands = [(); 2].map(|()| ProxyProcess::build_command(&directory, &config));
        Self {
            proxies: commands.map(|mut command| ProxyProcess::spawn(&directory, &mut command)),
            origin,
            redis,
        }
    }

    fn send_request(&self, request: RequestBuilder) -> HttpMessage {
        request.send_to(&self.proxies[0])
    }

    /// Repeats `request` until it is a hit at both proxies, and returns the last response.
    fn warm_cache(&self, request: &RequestBuilder) -> HttpMessage {
        let wait_for_hit =
            |proxy: &ProxyProcess| wait_for("a hit", || Some(request.send_to(proxy)).filter(is_hit));
        wait_for_hit(&self.proxies[0]);
        wait_for_hit(&self.proxies[1])
    }

    /// Schedules a refresh of `target`, with an interval that is longer than any test.
    fn schedule_refresh(&self, target: &str) {
        let refresh = serde_json::json!({"url": format!("http://app.test{target}"), "interval": 3600});
        self.proxies[0]
            .call_admin_api(build_request("PUT", "/v1/pages/refresh").json(refresh))
            .assert_status(204);
    }

    fn redis(&self) -> &RedisServer {
        self.redis.as_ref().unwrap()
    }

    fn redis_mut(&mut self) -> &mut RedisServer {
        self.redis.as_mut().unwrap()
    }

    fn new_browser(&self) -> Browser {
        Browser::new(self.proxies.iter().map(|proxy| proxy.address))
    }
}

fn cache_status(response: &HttpMessage) -> &str {
    response.header("cache-status").unwrap().strip_prefix("sessiongate; ").unwrap()
}

fn is_hit(response: &HttpMessage) -> bool {
    cache_status(response) == "hit"
}

/// The origin's request count for this target when it produced `response`, starting at 1.
fn response_number(response: &HttpMessage) -> usize {
    response.header("number").unwrap().parse().unwrap()
}
