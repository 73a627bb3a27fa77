//! The standard test setup: two proxies that share one store and three echo backends.

use super::{
    Backend, Browser, FaultProxy, HttpMessage, ProxyProcess, RedisServer, RequestBuilder, TempDirectory,
};

#[derive(Clone, Copy, PartialEq)]
pub enum StoreKind {
    Redis,
    Sqlite,
}

impl StoreKind {
    /// Returns the `store.url`, and the started server if the store is Redis.
    pub fn start_store(self) -> (String, Option<RedisServer>) {
        match self {
            Self::Redis => {
                let redis = RedisServer::start();
                (redis.url(), Some(redis))
            }
            Self::Sqlite => ("sqlite://sessions.db".into(), None),
        }
    }
}

pub struct TestEnvironment {
    pub proxies: [ProxyProcess; 2],
    pub backends: [Backend; 3],
    pub redis: Option<RedisServer>,
    pub directory: TempDirectory,
    pub config: String,
}

const ROUTES: &str = r#"
[[routes]]
path = "/"
[[routes]]
path = "/lazy"
session = "lazy"
[[routes]]
path = "/static"
session = "off"
[[routes]]
path = "/account"
session = "require"
headers = { Remote-User = "user", X-Tenant = "data.tenant" }
"#;

impl TestEnvironment {
    pub fn start(store_kind: StoreKind) -> Self {
        Self::start_with_settings(store_kind, "")
    }

    /// `settings` is inserted at the top level of the config, before `ROUTES`.
    pub fn start_with_settings(store_kind: StoreKind, settings: &str) -> Self {
        let (url, redis) = store_kind.start_store();
        Self::start_with_store_url(&url, redis, settings)
    }

    pub fn start_with_redis(redis: RedisServer, settings: &str) -> Self {
        Self::start_with_store_url(&redis.url(), Some(redis), settings)
    }

    /// The proxies connect to `redis` through the returned `FaultProxy`.
    pub fn start_with_fault_proxy(redis: RedisServer, settings: &str) -> (Self, FaultProxy) {
        let fault_proxy = FaultProxy::start(redis.address);
        let url = format!("redis://{}", fault_proxy.address);
        (Self::start_with_store_url(&url, Some(redis), settings), fault_proxy)
    }

    pub fn start_with_store_url(url: &str, redis: Option<RedisServer>, settings: &str) -> Self {
        let (directory, backends) = (TempDirectory::new(), ["a", "b", "c"].map(Backend::start_echo));
        let servers = backends.each_ref().map(Backend::url);
        // Parallel tests share the CPUs and the disk, so a healthy store can take over a second to
        // respond.
        let timeout_setting = if settings.contains("store.timeout") { "" } else { "store.timeout = '10s'" };
        let config = format!(
            "store.url = {url:?}\n{timeout_setting}\nupstreams.app.servers = {servers:?}\n{settings}\n{ROUTES}"
        );
        directory.write_file("sessiongate.toml", &config);
        let commands = [(); 2].map(|()| ProxyProcess::build_command(&directory, &config));
        let proxies = commands.map(|mut command| ProxyProcess::spawn(&directory, &mut command));
        Self { proxies, backends, redis, directory, config }
    }

    /// A browser whose requests alternate between the proxies.
    pub fn new_browser(&self) -> Browser {
        Browser::new(self.proxies.iter().map(|proxy| proxy.address))
    }

    #[track_caller]
    pub fn call_admin_api(&self, request: RequestBuilder) -> HttpMessage {
        self.proxies[1].call_admin_api(request)
    }

    pub fn redis(&self) -> &RedisServer {
        self.redis.as_ref().unwrap()
    }

    pub fn redis_mut(&mut self) -> &mut RedisServer {
        self.redis.as_mut().unwrap()
    }

    pub fn get_miss_count(&self, reason: &str) -> f64 {
        self.proxies.iter().map(|proxy| proxy.get_miss_count(reason)).sum()
    }

    pub fn allow_error(&self, text: &str) {
        self.proxies.iter().for_each(|proxy| proxy.allow_error(text));
    }

    pub fn log(&self) -> String {
        self.proxies.iter().map(|proxy| proxy.log()).collect()
    }

    #[track_caller]
    pub fn expect_error(&self, text: &str) {
        self.allow_error(text);
        super::wait_until(&format!("{text:?} in a log"), || self.log().contains(text));
    }

    /// The number of session records in the store, live or not.
    pub fn count_records(&self) -> usize {
        match &self.redis {
            Some(redis) => redis.list_keys("*:s:*").len(),
            None => {
                self.open_database().query_one("SELECT count(*) FROM sessions", [], |row| row.get(0)).unwrap()
            }
        }
    }

    pub fn open_database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.directory.path("sessions.db")).unwrap()
    }

    /// The raw content of the store's files, for checks that a secret is not stored.
    pub fn dump_store(&self) -> String {
        let files = match &self.redis {
            Some(redis) => {
                redis.run_command::<()>(&["CONFIG", "SET", "rdbcompression", "no"]);
                redis.run_command::<()>(&["SAVE"]);
                vec![redis.directory.path("dump.rdb")]
            }
            None => vec![self.directory.path("sessions.db"), self.directory.path("sessions.db-wal")],
        };
        files.iter().map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned()).collect()
    }
}

impl From<&TestEnvironment> for std::net::SocketAddr {
    fn from(env: &TestEnvironment) -> Self {
        env.proxies[0].address
    }
}
