//! The child processes of one strategy: a proxy and its backends.

use std::cell::RefCell;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use axum::BoxError;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::strategy::{CompareOptions, SessionLocation, Strategy};
use crate::api_types::{SessionList, SessionView};
use crate::demo::local_sessions::{REPLICATION_PATH, SessionMap};
use crate::http_client::HttpClient;

const DEFAULT_BACKEND_COUNT: usize = 3;
const MAX_BACKEND_COUNT: usize = 4;
const WAIT_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Deployment {
    pub proxy_address: SocketAddr,
    admin_client: HttpClient,
    location: SessionLocation,
    /// The proxy's config, without the list of servers.
    base_config: String,
    backend_addresses: Vec<SocketAddr>,
    /// `None` for a killed backend.
    backends: Vec<Option<KillOnDrop>>,
    proxy: Option<KillOnDrop>,
    directory: TempDir,
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Deployment {
    pub async fn start(strategy: &Strategy, options: &CompareOptions) -> Result<Self, BoxError> {
        let Strategy { location, balance, .. } = *strategy;
        let mut addresses = find_free_addresses(MAX_BACKEND_COUNT + 2)?;
        let (admin_address, proxy_address) = (addresses.remove(0), addresses.remove(0));
        let route_mode = match location {
            // In this mode a replayed cookie creates no provisional session, which could not be listed.
            SessionLocation::Cookie | SessionLocation::Store => "lazy",
            _ if balance == "session" => "auto",
            _ => "off",
        };
        let base_config = format!(
            "listen = '{proxy_address}'\nadmin.listen = '{admin_address}'\nthreads = 1\n\
             trusted_proxies = '127.0.0.1'\nstore.prefix = 'sessiongate-compare-{:x}'\n\
             session = {{ idle_timeout = '10m', keep_events = '1m' }}\n\
             routes.session = '{route_mode}'\nupstreams.shop.balance = '{balance}'\n",
            rand::random::<u32>(),
        );
        let admin_token = hex::encode(rand::random::<[u8; 16]>());
        let mut deployment = Self {
            proxy_address,
            admin_client: HttpClient::new(admin_address, None).with_bearer_token(&admin_token)?,
            location,
            base_config,
            backend_addresses: addresses,
            backends: Vec::new(),
            proxy: None,
            directory: tempfile::tempdir()?,
        };
        deployment.set_backend_count(DEFAULT_BACKEND_COUNT).await?;

        let mut command = deployment.build_command(&["run", "--config", "proxy.toml"])?;
        let store_url = match (location, &options.redis_url) {
            (SessionLocation::Cookie, _) => {
                command.env("SESSIONGATE_KEYS", BASE64_STANDARD.encode(rand::random::<[u8; 32]>()));
                "cookie:"
            }
            (SessionLocation::Store, Some(url)) => url,
            _ => "sqlite://sessions.db",
        };
        command.env("SESSIONGATE_STORE", store_url).env("SESSIONGATE_ADMIN_TOKEN", admin_token);
        deployment.proxy = Some(KillOnDrop(command.spawn()?));
        deployment.wait_until_converged().await?;
        Ok(deployment)
    }

    pub fn count_running_backends(&self) -> usize {
        self.backends.iter().flatten().count()
    }

    pub fn kill_backend(&mut self, index: usize) {
        self.backends[index] = None;
    }

    /// Starts a backend that the proxy's config already lists, and waits until the proxy uses it.
    pub async fn start_backend(&mut self, index: usize) -> Result<(), BoxError> {
        self.spawn_backend(index).await?;
        self.wait_until_converged().await
    }

    /// Starts or kills backends at the end of the list, and makes a running proxy reload its config.
    pub async fn set_backend_count(&mut self, count: usize) -> Result<(), BoxError> {
        let old_count = self.backends.len();
        self.backends.resize_with(count, || None);
        for index in old_count..count {
            self.spawn_backend(index).await?;
        }
        let servers: Vec<_> = self.backend_addresses[..count].iter().map(SocketAddr::to_string).collect();
        // The health check lets the proxy detect a restarted backend at once.
        let config = format!(
            "{}upstreams.shop.servers = {servers:?}\n\
             upstreams.shop.health = {{ interval = '50ms', fall = 1, rise = 1 }}\n",
            self.base_config
        );
        fs::write(self.directory.path().join("proxy.toml"), config)?;
        let Some(proxy) = &self.proxy else { return Ok(()) };
        kill_process(Pid::from_child(&proxy.0), Signal::HUP)?;
        self.wait_until_converged().await
    }

    /// Waits until the proxy reports no store error, and exactly the running backends as up.
    pub async fn wait_until_converged(&self) -> Result<(), BoxError> {
        let is_converged = async || {
            let status: Value = self.admin_client.get_json("/v1/status").await.unwrap_or_default();
            let servers = status["servers"].as_array().into_iter().flatten();
            status["store"]["error"].is_null()
                && servers.map(|server| server["up"] == true).eq(self.backends.iter().map(Option::is_some))
        };
        self.wait_until("the proxy, its store and its backends", is_converged).await
    }

    /// Sums the sizes of the user names and attributes in the store, or on all backends.
    pub async fn count_session_bytes(&self) -> Result<usize, BoxError> {
        let get_size = |data: &str, user: Option<String>| data.len() + user.unwrap_or_default().len();
        let mut total = 0;
        for session in self.list_stored_sessions().await? {
            total += get_size(session.data.get(), session.user);
        }
        if self.has_local_sessions() {
            for address in &self.backend_addresses[..self.backends.len()] {
                let sessions: SessionMap = HttpClient::new(address, None).get_json(REPLICATION_PATH).await?;
                for session in sessions.into_values().flatten() {
                    total += get_size(&session.data, session.user);
                }
            }
        }
        Ok(total)
    }

    /// Leaves only keys with a TTL in the user's Redis: the events, and the marker of the proxy's lease.
    pub async fn revoke_sessions_and_stop(mut self) -> Result<(), BoxError> {
        for session in self.list_stored_sessions().await? {
            let path = format!("/v1/sessions/{}", session.id);
            self.admin_client.request_json::<()>(Method::DELETE, &path, "").await?;
        }
        let Some(proxy) = self.proxy.take().map(RefCell::new) else { return Ok(()) };
        kill_process(Pid::from_child(&proxy.borrow().0), Signal::INT)?;
        self.wait_until("the proxy to stop", async || !matches!(proxy.borrow_mut().0.try_wait(), Ok(None)))
            .await
    }

    fn has_local_sessions(&self) -> bool {
        matches!(self.location, SessionLocation::Local | SessionLocation::Replicated)
    }

    /// Lists the sessions in the central store, if the strategy has one.
    async fn list_stored_sessions(&self) -> Result<Vec<SessionView>, BoxError> {
        let mut sessions = Vec::new();
        let mut next_cursor = (self.location == SessionLocation::Store).then(String::new);
        while let Some(cursor) = next_cursor {
            let target = format!("/v1/sessions?limit=1000&cursor={cursor}");
            let page: SessionList = self.admin_client.get_json(&target).await?;
            sessions.extend(page.sessions);
            next_cursor = page.next;
        }
        Ok(sessions)
    }

    async fn spawn_backend(&mut self, index: usize) -> Result<(), BoxError> {
        let address = self.backend_addresses[index];
        let mut command =
            self.build_command(&["demo-backend", &format!("backend-{index}"), &address.to_string()])?;
        command.args(self.has_local_sessions().then_some("--local"));
        if self.location == SessionLocation::Replicated {
            let peers = self.backend_addresses.iter().filter(|&&peer| peer != address);
            command.args(peers.map(|peer| format!("--peer={peer}")));
        }
        self.backends[index] = Some(KillOnDrop(command.stdin(Stdio::piped()).spawn()?));
        let client = HttpClient::new(address, None);
        self.wait_until("a backend to start", async || client.get_json::<Value>("/").await.is_ok()).await
    }

    /// Builds a command for this executable, without the caller's `SESSIONGATE_*` variables.
    fn build_command(&self, arguments: &[&str]) -> Result<Command, BoxError> {
        let log_file = File::options().create(true).append(true).open(self.directory.path().join("log"))?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).current_dir(&self.directory);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log_file);
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"SESSIONGATE_") {
                command.env_remove(name);
            }
        }
        Ok(command)
    }

    async fn wait_until(&self, description: &str, condition: impl AsyncFn() -> bool) -> Result<(), BoxError> {
        let started_at = Instant::now();
        while !condition().await {
            if started_at.elapsed() > WAIT_TIMEOUT {
                let log = fs::read_to_string(self.directory.path().join("log"))?;
                let last_line = log.lines().last().unwrap_or_default();
                return Err(format!("timed out waiting for {description}; last log line: {last_line}").into());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

/// Uses ports below the ephemeral range, so that the port of a killed backend stays free.
fn find_free_addresses(count: usize) -> Result<Vec<SocketAddr>, BoxError> {
    let ports = (0..1000).map(|_| rand::random_range(30_000..32_768));
    let listeners: Vec<_> =
        ports.filter_map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()).take(count).collect();
    if listeners.len() < count {
        return Err(format!("cannot find {count} free ports from 30000 to 32767").into());
    }
    Ok(listeners.iter().map(TcpListener::local_addr).collect::<Result<_, _>>()?)
}
