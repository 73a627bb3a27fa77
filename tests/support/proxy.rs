//! A running sessiongate process. The test fails if the log has an error that it did not allow.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::process::Command;
use std::sync::Mutex;

use serde_json::Value;

use super::{
    Backend, Browser, HttpMessage, Process, RequestBuilder, TempDirectory, build_binary_command, get,
    wait_until,
};

pub const ADMIN_TOKEN: &str = "the admin token of the tests";

pub struct ProxyProcess {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub directory: TempDirectory,
    process: Process,
    allowed_errors: Mutex<Vec<String>>,
}

impl ProxyProcess {
    pub fn start(config: &str) -> Self {
        Self::start_in_directory(&TempDirectory::new(), config)
    }

    /// Starts a proxy whose upstream `app` is `backends`. `settings` is appended to `[upstreams.app]`, so
    /// it may start with keys of that table and continue with other tables.
    pub fn start_with_backends(backends: &[&Backend], settings: &str) -> Self {
        let servers: Vec<_> = backends.iter().map(|backend| backend.url()).collect();
        Self::start(&format!("[upstreams.app]\nservers = {servers:?}\n{settings}"))
    }

    pub fn start_in_directory(directory: &TempDirectory, config: &str) -> Self {
        Self::spawn(directory, &mut Self::build_command(directory, config))
    }

    pub fn build_command(directory: &TempDirectory, config: &str) -> Command {
        let mut command = build_binary_command(directory);
        command.arg("run").arg("--config").arg(directory.write_file("sessiongate.toml", config));
        command.args(["--admin", "127.0.0.1:0"]).env("SESSIONGATE_ADMIN_TOKEN", ADMIN_TOKEN);
        for (key, default_value) in [("listen", "127.0.0.1:0"), ("threads", "2")] {
            if !config.lines().any(|line| line.trim_start().starts_with(&format!("{key} ="))) {
                command.args([&format!("--{key}"), default_value]);
            }
        }
        command
    }

    pub fn spawn(directory: &TempDirectory, command: &mut Command) -> Self {
        let process = Process::spawn(command);
        process.wait_for_log_line("workers");
        let (address, admin_address) = (
            parse_listen_addresses(&process, "clients")[0],
            parse_listen_addresses(&process, "the admin API")[0],
        );
        Self {
            address,
            admin_address,
            directory: directory.clone(),
            process,
            allowed_errors: Mutex::default(),
        }
    }

    /// The TCP addresses in the log lines "listening for `listener_name`".
    pub fn list_addresses(&self, listener_name: &str) -> Vec<SocketAddr> {
        parse_listen_addresses(&self.process, listener_name)
    }

    #[track_caller]
    pub fn call_admin_api(&self, request: RequestBuilder) -> HttpMessage {
        request.bearer(ADMIN_TOKEN).send_to(self.admin_address)
    }

    /// The first page of `GET /v1/sessions`. `query` is empty or starts with `?`.
    pub fn list_sessions(&self, query: &str) -> Vec<Value> {
        let page = self.call_admin_api(get(&format!("/v1/sessions{query}"))).json();
        page["sessions"].as_array().unwrap().clone()
    }

    pub fn new_browser(&self) -> Browser {
        Browser::new([self.address])
    }

    /// Allows logged errors that contain `text`.
    pub fn allow_error(&self, text: &str) {
        self.allowed_errors.lock().unwrap().push(text.to_owned());
    }

    /// Allows logged errors that contain `text`, waits for one and returns it.
    #[track_caller]
    pub fn expect_error(&self, text: &str) -> String {
        self.allow_error(text);
        self.wait_for_log_line(text)
    }

    /// The sum of the series whose name and labels start with `series`.
    pub fn get_metric(&self, series: &str) -> f64 {
        let metrics = get("/metrics").send_to(self.admin_address).text();
        let lines = metrics.lines().filter(|line| line.starts_with(&format!("sessiongate_{series}")));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub fn count_cached_reads(&self) -> u64 {
        self.get_metric("redis_reads_total{source=\"cache") as u64
    }

    /// Reads the session until this proxy serves it under a lease.
    #[track_caller]
    pub fn wait_until_cached(&self, cookie: &str) {
        let initial_count = self.count_cached_reads();
        wait_until("a cached read", || {
            get("/").cookie(cookie).send_to(self).status() == 200 && self.count_cached_reads() > initial_count
        });
    }

    pub fn get_miss_count(&self, reason: &str) -> f64 {
        self.get_metric(&format!("cookie_misses_total{{reason=\"{reason}\"}}"))
    }

    /// Writes `config`, sends SIGHUP and waits until the reload has succeeded or failed.
    pub fn reload(&self, config: &str) {
        let reload_count = self.get_metric("config_reloads_total");
        self.directory.write_file("sessiongate.toml", config);
        self.send_signal(rustix::process::Signal::HUP);
        wait_until("the reload", || self.get_metric("config_reloads_total") > reload_count);
    }
}

/// Starts a proxy with one echo backend. `settings` is as for `ProxyProcess::start_with_backends`.
pub fn start_echo_proxy(settings: &str) -> (Backend, ProxyProcess) {
    let backend = Backend::start_echo("app");
    let proxy = ProxyProcess::start_with_backends(&[&backend], settings);
    (backend, proxy)
}

/// Starts a proxy with one echo backend. `top_level_keys` must not open a TOML table.
pub fn start_echo_proxy_with_config(top_level_keys: &str) -> (Backend, ProxyProcess) {
    let backend = Backend::start_echo("app");
    let proxy =
        ProxyProcess::start(&format!("{top_level_keys}\nupstreams.app.servers = {:?}", backend.url()));
    (backend, proxy)
}

fn parse_listen_addresses(process: &Process, listener_name: &str) -> Vec<SocketAddr> {
    let log = process.log();
    let lines = log.lines().filter(|line| line.contains(&format!("listening for {listener_name}")));
    lines.filter_map(|line| line.split([' ', '=', '"']).find_map(|word| word.parse().ok())).collect()
}

impl From<&ProxyProcess> for SocketAddr {
    fn from(proxy: &ProxyProcess) -> Self {
        proxy.address
    }
}

impl Deref for ProxyProcess {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for ProxyProcess {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for ProxyProcess {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let (log, allowed) = (self.log(), self.allowed_errors.lock().unwrap());
        for line in log.lines().filter(|line| line.contains("ERROR") || line.contains("panicked")) {
            assert!(allowed.iter().any(|text| line.contains(text)), "unexpected error in the log: {line}");
        }
    }
}
