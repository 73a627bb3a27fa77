//! Server discovery, load balancing and health checks.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::support::*;

fn build_config(backends: &[Backend], server_settings: &[&str], settings: &str) -> String {
    let format_server = |(index, backend): (usize, &Backend)| {
        format!("{{ url = {:?}, {} }},", backend.url(), server_settings.get(index).unwrap_or(&""))
    };
    let servers: String = backends.iter().enumerate().map(format_server).collect();
    format!(
        "trusted_proxies = '127.0.0.1'\nroutes.session = 'lazy'\n[upstreams.app]\nservers = [{servers}]\n{settings}"
    )
}

fn start_backends() -> [Backend; 3] {
    ["a", "b", "c"].map(Backend::start_echo)
}

fn count_requests_by_backend(proxy: &ProxyProcess, request_count: usize) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    (0..request_count).for_each(|_| *counts.entry(get("/").send_to(proxy).backend_name()).or_default() += 1);
    counts
}

fn list_backend_by_client(proxy: &ProxyProcess) -> Vec<String> {
    (0..150)
        .map(|n| {
            get("/").header("X-Forwarded-For", format!("10.{}.{n}.1", n % 7)).send_to(proxy).backend_name()
        })
        .collect()
}

#[test]
fn round_robin_follows_weights_and_skips_a_stopped_server() {
    let mut backends = start_backends();
    let proxy =
        ProxyProcess::start(&build_config(&backends, &["weight = 100", "weight = 200", "weight = 300"], ""));
    assert_eq!(Vec::from_iter(count_requests_by_backend(&proxy, 60).into_values()), [10, 20, 30]);
    backends[1].stop();
    let counts = count_requests_by_backend(&proxy, 80);
    assert!((18..=22).contains(&counts["a"]) && counts.len() == 2, "{counts:?}");
    backends[1].start();
    wait_until("b to return", || get("/").send_to(&proxy).backend_name() == "b");
}

#[test]
fn least_connections_avoids_busy_servers() {
    let backends = start_backends();
    let proxy = ProxyProcess::start(&build_config(&backends, &[], "balance = 'least-connections'"));
    let held = [get("/").send_and_hold(&proxy), get("/").send_and_hold(&proxy)];
    let counts = count_requests_by_backend(&proxy, 10);
    assert_eq!(counts.len(), 1);
    held.into_iter().for_each(|request| assert!(!counts.contains_key(&request.release().backend_name())));
}

#[test]
fn hash_balancing_remaps_only_the_clients_of_a_stopped_server() {
    for balance in ["ip-hash", "consistent-ip"] {
        let mut backends = start_backends();
        let proxy = ProxyProcess::start(&build_config(&backends, &[], &format!("balance = '{balance}'")));
        let before = list_backend_by_client(&proxy);
        assert!(
            ["a", "b", "c"].iter().all(|name| before
                .iter()
                .filter(|backend_name| backend_name == name)
                .count()
                > 20)
        );
        backends[1].stop();
        assert!(
            before
                .iter()
                .zip(list_backend_by_client(&proxy))
                .all(|(old, new)| (*old == "b") != (*old == new))
        );
        backends[1].start();
        wait_until("b's clients to return", || list_backend_by_client(&proxy) == before);
    }
}

#[test]
fn consistent_ip_moves_only_the_clients_of_a_new_server() {
    let backends = ["a", "b", "c", "d"].map(Backend::start_echo);
    let proxy = ProxyProcess::start(&build_config(&backends[..3], &[], "balance = 'consistent-ip'"));
    let before = list_backend_by_client(&proxy);
    proxy.reload(&build_config(&backends, &[], "balance = 'consistent-ip'"));
    let after = list_backend_by_client(&proxy);
    assert!(
        after.contains(&"d".into()) && before.iter().zip(&after).all(|(old, new)| old == new || new == "d")
    );
}

test_each_store!(session_affinity_holds_until_the_server_stops);

fn session_affinity_holds_until_the_server_stops(store_kind: StoreKind) {
    let mut env = TestEnvironment::start_with_settings(store_kind, "upstreams.app.balance = 'session'");
    let mut browser = env.new_browser();
    let pinned_backend = browser.get_session().backend_name();
    browser.send_ok(post("/").session_login("ada"));
    (0..6).for_each(|_| {
        assert_eq!(
            (browser.get_session().backend_name(), browser.get_session().session_data()),
            (pinned_backend.clone(), serde_json::json!({}))
        )
    });
    let backend = &mut env.backends[usize::from(pinned_backend.as_bytes()[0] - b'a')];
    backend.stop();
    let new_backends = run_in_parallel(4, |_| browser.clone().get_session().backend_name());
    assert!(new_backends.iter().all(|name| *name == new_backends[0] && *name != pinned_backend));
    backend.start();
    wait_until("the server to return", || get("/static").send_to(&env).backend_name() == pinned_backend);
    (0..6).for_each(|_| assert_eq!(browser.get_session().backend_name(), new_backends[0]));
}

#[test]
fn draining_server_keeps_its_sessions_and_gets_no_new_ones() {
    let backends = start_backends();
    let proxy = ProxyProcess::start(&build_config(&backends, &[], "balance = 'session'"));
    let start_session = || {
        let mut browser = proxy.new_browser();
        (browser.send_ok(get("/").session_control("start")).backend_name(), browser)
    };
    let (_, mut pinned) =
        std::iter::repeat_with(start_session).find(|(backend_name, _)| backend_name == "a").unwrap();
    proxy.reload(&build_config(&backends, &["drain = true"], "balance = 'session'"));
    (0..9).for_each(|_| {
        assert_eq!((pinned.get_session().backend_name().as_str(), start_session().0 == "a"), ("a", false))
    });
}

#[test]
fn active_health_checks_eject_and_restore_a_server() {
    let is_healthy = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let backend_is_healthy = is_healthy.clone();
    let checked_backend = Backend::start_with_handler(move |mut connection| {
        let mut request = connection.read_message()?;
        if request.target() == "/healthz" && !backend_is_healthy.load(std::sync::atomic::Ordering::SeqCst) {
            request.headers.push(("Status".into(), "503".into()));
        }
        Backend::send_echo_response("moody", &request, &mut connection)
    });
    let backends = [checked_backend, Backend::start_echo("b")];
    let proxy = ProxyProcess::start(&build_config(
        &backends,
        &[],
        "health = { path = '/healthz', interval = '50ms' }",
    ));
    assert!(proxy.wait_for_log_line("fails its health check").contains("status 503"));
    assert_eq!((count_requests_by_backend(&proxy, 6).len(), proxy.get_metric("server_up")), (1, 1.0));
    is_healthy.store(true, std::sync::atomic::Ordering::SeqCst);
    proxy.wait_for_log_line("passes its health check again");
    assert_eq!(count_requests_by_backend(&proxy, 6).len(), 2);
}

#[test]
fn server_that_times_out_is_ejected() {
    let unresponsive = Backend::start_with_handler(|mut connection| {
        connection.read_message().and_then(|_| connection.read_line()).map(drop)
    });
    let backends = [unresponsive, Backend::start_echo("b")];
    let proxy = ProxyProcess::start(&build_config(&backends, &[], "timeout = '500ms'"));
    proxy.allow_error("timed out waiting for a response");
    let statuses = [(); 12].map(|()| get("/").send_to(&proxy).status());
    assert_eq!(statuses.iter().filter(|&&status| status == 504).count(), 3, "{statuses:?}");
    assert_eq!(statuses[6..], [200; 6]);
}

#[test]
fn hostname_resolves_to_all_addresses_and_follows_dns_changes() {
    let (directory, port) = (TempDirectory::new(), reserve_address().port());
    let _backends =
        [1, 2, 3].map(|n| Backend::start_echo_at(&n.to_string(), SocketAddr::from(([127, 0, 0, n], port))));
    let hosts = directory.write_file("hosts", "127.0.0.1 app.test\n127.0.0.2 app.test\n");
    let config = format!(
        "routes.session = 'off'\nupstreams.app = {{ servers = 'app.test:{port}', resolve_interval = '50ms' }}"
    );
    let mut command = ProxyProcess::build_command(&directory, &config);
    // nss_wrapper resolves from the file, so no DNS query is sent.
    let proxy = ProxyProcess::spawn(
        &directory,
        command.env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", &hosts),
    );
    assert_eq!(Vec::from_iter(count_requests_by_backend(&proxy, 6).into_keys()), ["1", "2"]);
    // nss_wrapper reloads the file only if its mtime, in seconds, has changed.
    let next_hosts = std::fs::File::create(directory.path("next")).unwrap();
    std::io::Write::write_all(&mut &next_hosts, b"127.0.0.3 app.test\n").unwrap();
    next_hosts.set_modified(std::time::SystemTime::UNIX_EPOCH + WAIT_TIMEOUT).unwrap();
    std::fs::rename(directory.path("next"), hosts).unwrap();
    proxy.wait_for_log_line("the servers have changed");
    assert_eq!(Vec::from_iter(count_requests_by_backend(&proxy, 6).into_keys()), ["3"]);
}

#[test]
fn timeouts_of_one_session_do_not_break_affinity() {
    let env = TestEnvironment::start_with_settings(
        StoreKind::Redis,
        "upstreams.app.balance = 'session'\nupstreams.app.timeout = '1s'",
    );
    env.allow_error("timed out waiting for a response");
    let mut browser = Browser::new([env.proxies[0].address]);
    let pinned_backend = browser.get_session().backend_name();
    run_in_parallel(3, |_| browser.clone().send(get("/").header("Hold", "for ever")).assert_status(504));
    assert_eq!(browser.get_session().backend_name(), pinned_backend);
}
