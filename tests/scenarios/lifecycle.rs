//! Reloads, restarts and shutdown, with no failed request.

use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// Runs `action` while four clients each increment a counter in their session, and checks every value.
/// `action` receives a function that waits for more traffic. `select_proxy` maps a client's index to a
/// proxy, as a load balancer would.
fn run_under_load(
    method: &str,
    select_proxy: impl Fn(usize) -> SocketAddr + Sync,
    action: impl FnOnce(&dyn Fn()),
) {
    let (is_stopped, response_count) = (AtomicBool::new(false), AtomicUsize::new(0));
    let run_client = |index: usize| {
        let cookie = get("/").send_to(select_proxy(index)).session_cookie().unwrap();
        let mut connection = RawConnection::connect(select_proxy(index));
        for count in (0..).take_while(|_| !is_stopped.load(SeqCst)) {
            let response = connection
                .send_request(
                    build_request(method, "/").cookie(&cookie).session_add(json!({"n": 1})).to_bytes(),
                )
                .assert_status(200);
            assert_eq!(response.session_data()["n"].as_u64().unwrap_or(0), count);
            response_count.fetch_add(1, SeqCst);
            if response.header("connection") == Some("close") {
                connection = RawConnection::connect(select_proxy(index));
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run_in_parallel(4, run_client));
        let _stop = StopOnDrop(&is_stopped);
        let wait_for_traffic = || {
            let initial_count = response_count.load(SeqCst);
            wait_until("traffic", || response_count.load(SeqCst) > initial_count + 30);
        };
        wait_for_traffic();
        action(&wait_for_traffic);
        wait_for_traffic();
    });
}

#[test]
fn twenty_reloads_fail_no_request() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let proxy = &env.proxies[0];
    run_under_load(
        "POST",
        |_| proxy.address,
        |wait_for_traffic| {
            for round in 0..20 {
                proxy.reload(&format!(
                    "{}\n[[routes]]\npath = '/new'\nset_response_headers.Round = '{round}'",
                    env.config
                ));
                wait_until("the new route", || {
                    get("/new").send_to(proxy).header("round") == Some(&round.to_string())
                });
                wait_for_traffic();
            }
        },
    );
}

#[test]
fn rolling_backend_restart_fails_no_request() {
    let mut env = TestEnvironment::start(StoreKind::Redis);
    let proxy = &env.proxies[0];
    run_under_load(
        "GET",
        |_| proxy.address,
        |wait_for_traffic| {
            for backend in &mut env.backends {
                backend.stop();
                wait_for_traffic();
                let initial_count = backend.request_count();
                backend.start();
                wait_until("the backend to be used again", || backend.request_count() > initial_count);
            }
        },
    );
}

#[test]
fn sigterm_of_one_of_two_proxies_fails_no_request() {
    let mut env = TestEnvironment::start_with_settings(StoreKind::Redis, "shutdown.delay = '2s'");
    let (addresses, admin_address) =
        (env.proxies.each_ref().map(|proxy| proxy.address), env.proxies[0].admin_address);
    let is_ready = AtomicBool::new(true);
    run_under_load(
        "POST",
        |index| addresses[if is_ready.load(SeqCst) { index % 2 } else { 1 }],
        |_| {
            let held_request = post("/").send_and_hold(addresses[0]);
            env.proxies[0].send_signal(Signal::TERM);
            wait_until("readiness to fail", || get("/readyz").send_to(admin_address).status() == 503);
            get("/").send_to(addresses[0]).assert_status(200);
            is_ready.store(false, SeqCst);
            wait_until("the port to close", || TcpStream::connect(addresses[0]).is_err());
            get("/livez").send_to(admin_address).assert_status(200);
            assert!(held_request.release().assert_status(200).session_cookie().is_some());
            assert!(env.proxies[0].wait_for_exit().success());
        },
    );
    assert!(!env.log().contains("still busy"));
}

#[test]
fn shutdown_drain_times_out() {
    let (_backend, mut proxy) = start_echo_proxy("[shutdown]\ndelay = '0s'\ntimeout = '300ms'");
    let _held_request = get("/").send_and_hold(&proxy);
    proxy.send_signal(Signal::TERM);
    assert!(proxy.wait_for_exit().success());
    proxy.wait_for_log_line("still busy");
}

#[test]
fn configmap_swap_is_reloaded_and_invalid_config_is_ignored() {
    let (directory, backends) = (TempDirectory::new(), ["a", "b"].map(Backend::start_echo));
    let publish_version = |version: &str, config: String| {
        std::fs::create_dir(directory.path(version)).unwrap();
        directory.write_file(&format!("{version}/gate.toml"), config);
        std::os::unix::fs::symlink(version, directory.path("..new")).unwrap();
        std::fs::rename(directory.path("..new"), directory.path("..data")).unwrap();
    };
    let build_config = |backend: &Backend| {
        format!(
            "listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'\nupstreams.app.servers = {:?}\n",
            backend.url()
        )
    };
    publish_version("1", build_config(&backends[0]));
    std::os::unix::fs::symlink("..data/gate.toml", directory.path("gate.toml")).unwrap();
    let proxy = ProxyProcess::spawn(
        &directory,
        build_binary_command(&directory).args(["run", "--config", "gate.toml"]),
    );

    publish_version("2", build_config(&backends[1]) + "treads = 2");
    proxy.expect_error("keeping the old config");
    proxy.wait_for_log_line(
        "gate.toml:4: error: unknown key \"treads\" at the top level; did you mean \"threads\"?",
    );
    publish_version("3", build_config(&backends[1]) + "threads = 7");
    proxy.wait_for_log_line("a change to threads needs a restart");
    assert_eq!(
        (get("/").send_to(&proxy).backend_name().as_str(), proxy.get_metric("config_current")),
        ("a", 0.0)
    );

    publish_version("4", build_config(&backends[1]));
    proxy.wait_for_log_line("reloaded the config");
    assert_eq!(
        (get("/").send_to(&proxy).backend_name().as_str(), proxy.get_metric("config_current")),
        ("b", 1.0)
    );
}

#[test]
fn worker_count_defaults_to_available_parallelism() {
    let directory = TempDirectory::new();
    let proxy = ProxyProcess::spawn(
        &directory,
        build_binary_command(&directory)
            .args("run --upstream 127.0.0.1:1 --listen 127.0.0.1:0 --admin 127.0.0.1:0".split(' ')),
    );
    assert!(
        proxy
            .wait_for_log_line("workers")
            .ends_with(&format!("workers={}", std::thread::available_parallelism().unwrap()))
    );
    assert!(directory.path("sessiongate/sessions.db").exists());
}
