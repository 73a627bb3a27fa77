//! Client identification: forwarded headers, trusted proxies and the PROXY protocol.

use crate::support::*;

fn start_proxy(settings: &str) -> (Backend, ProxyProcess) {
    let route = "routes = { session = 'off', headers = { Client = 'client_ip' } }";
    start_echo_proxy_with_config(&format!("{settings}\n{route}"))
}

#[test]
fn forwarded_headers_from_an_untrusted_peer_are_dropped_with_one_warning() {
    let (_backend, proxy) = start_proxy("log.access = true");
    let names = [
        "X-Forwarded-For",
        "X_Forwarded_For",
        "X-Forwarded-Host",
        "X-Forwarded-Proto",
        "X-Real-IP",
        "Forwarded",
    ];
    for _ in 0..3 {
        let response =
            names.iter().fold(get("/"), |request, name| request.header(name, "6.6.6.6")).send_to(&proxy);
        assert!(!response.text().contains("6.6.6.6"));
        let upstream_request = response.get_echoed_request();
        assert_eq!(
            (upstream_request.header("x-forwarded-for"), upstream_request.header("x-forwarded-proto")),
            (Some("127.0.0.1"), Some("http"))
        );
    }
    get("/last").send_to(&proxy);
    proxy.wait_for_log_line("/last");
    assert_eq!(proxy.log().matches("not in trusted_proxies").count(), 1);
}

#[test]
fn client_ip_is_the_last_untrusted_address_in_x_forwarded_for() {
    let (_backend, proxy) = start_proxy("trusted_proxies = ['127.0.0.1', '10.0.0.0/8']\nlog.access = true");
    let request =
        get("/").header("X-Forwarded-For", "6.6.6.6, 203.0.113.7:4711").header("X-Forwarded-For", "10.1.1.1");
    let upstream_request = request
        .header("X-Forwarded-Proto", "https")
        .header("X-Forwarded-Host", "shop.test")
        .header("X_Forwarded_For", "6.6.6.6")
        .send_to(&proxy)
        .get_echoed_request();
    assert_eq!(
        upstream_request.header("x-forwarded-for"),
        Some("6.6.6.6, 203.0.113.7:4711, 10.1.1.1, 127.0.0.1")
    );
    let values = ["client", "x-forwarded-proto", "x-forwarded-host", "x_forwarded_for"]
        .map(|name| upstream_request.header(name));
    assert_eq!(values, [Some("203.0.113.7"), Some("https"), Some("shop.test"), None]);
    proxy.wait_for_log_line("client=203.0.113.7");
    assert_eq!(
        get("/")
            .header("X-Forwarded-For", "1.1.1.1, unknown")
            .send_to(&proxy)
            .get_echoed_request()
            .header("client"),
        Some("127.0.0.1")
    );
}

#[test]
fn ipv4_mapped_peer_is_treated_as_ipv4() {
    let (_backend, proxy) = start_proxy("listen = '[::ffff:127.0.0.1]:0'\ntrusted_proxies = '127.0.0.1'");
    let upstream_request = get("/")
        .header("X-Forwarded-For", "1.2.3.4")
        .send_to(([127, 0, 0, 1], proxy.address.port()))
        .get_echoed_request();
    assert_eq!(upstream_request.header("x-forwarded-for"), Some("1.2.3.4, 127.0.0.1"));
}

#[test]
fn proxy_protocol_sets_the_client_address() {
    const LISTEN: &str = "listen = { address = '127.0.0.1:0', proxy_protocol = true }";
    let v1 = b"PROXY TCP4 203.0.113.7 10.0.0.1 4711 80\r\n".to_vec();
    let v2 =
        [&b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c"[..], &[203, 0, 113, 7, 10, 0, 0, 1, 18, 103, 0, 80]].concat();
    let (_backend, proxy) = start_proxy(&format!("{LISTEN}\ntrusted_proxies = '127.0.0.1'"));
    for header in [&v1, &v2] {
        let mut connection = RawConnection::connect(proxy.address);
        let upstream_request = connection
            .send(&header[..9])
            .send_request([&header[9..], &get("/").to_bytes()].concat())
            .get_echoed_request();
        assert_eq!(upstream_request.header("x-forwarded-for"), Some("203.0.113.7"));
    }
    assert!(RawConnection::connect(proxy.address).send(get("/").to_bytes()).is_closed_by_peer());

    let (_backend, proxy) = start_proxy(&format!("{LISTEN}\ntrusted_proxies = '10.0.0.1'"));
    assert!(
        RawConnection::connect(proxy.address).send([v1, get("/").to_bytes()].concat()).is_closed_by_peer()
    );
}

#[test]
fn unix_sockets_work_for_listeners_and_upstreams() {
    use std::os::unix::net::{UnixListener, UnixStream};
    let directory = TempDirectory::new();
    let backend = UnixListener::bind(directory.path("app.sock")).unwrap();
    std::thread::spawn(move || {
        let mut connection = RawConnection::new(backend.accept().unwrap().0);
        let request = connection.read_message().unwrap();
        Backend::send_echo_response("unix", &request, &mut connection)
    });
    let config = "listen = ['127.0.0.1:0', 'unix:gate.sock']\nupstreams.app = { servers = 'unix:app.sock', balance = 'consistent-ip' }";
    drop(ProxyProcess::start_in_directory(&directory, config));
    let _restarted = ProxyProcess::start_in_directory(&directory, config);
    let response = RawConnection::new(UnixStream::connect(directory.path("gate.sock")).unwrap())
        .send_request(get("/").to_bytes());
    assert_eq!(
        (response.backend_name().as_str(), response.get_echoed_request().header("x-forwarded-for")),
        ("unix", Some("127.0.0.1"))
    );
}
