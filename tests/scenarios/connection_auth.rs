//! Backends that authenticate a connection, as IIS does with NTLM and Negotiate.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::support::*;

/// The credential `SCHEME start` gets a challenge. `SCHEME NAME` then authenticates the same connection
/// as `NAME`.
fn start_backend(closed_login_count: &Arc<AtomicUsize>) -> Backend {
    let closed_login_count = closed_login_count.clone();
    Backend::start_with_handler(move |mut connection| {
        let (mut is_challenged, mut user) = (false, None);
        while let Ok(request) = connection.read_message() {
            match request.header("authorization").and_then(|value| value.split_once(' ')) {
                Some((_, "start")) => (is_challenged, user) = (true, None),
                Some((_, name)) if is_challenged => user = Some(name.to_owned()),
                _ => {}
            }
            let status = if user.is_some() {
                "200 OK\r\nCache-Control: max-age=60"
            } else {
                "401 No\r\nWWW-Authenticate: NTLM"
            };
            let body = user.as_deref().unwrap_or_default();
            connection
                .try_send(format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len()))?;
        }
        closed_login_count.fetch_add(user.iter().count(), SeqCst);
        Ok(())
    })
}

fn log_in(proxy: &ProxyProcess, scheme: &str, user: &str, request: &RequestBuilder) -> RawConnection {
    let mut connection = RawConnection::connect(proxy.address);
    connection.send_request(request.to_bytes()).assert_status(401);
    connection
        .send_request(request.clone().header("Authorization", format!("{scheme} start")).to_bytes())
        .assert_status(401);
    let response = connection
        .send_request(request.clone().header("Authorization", format!("{scheme} {user}")).to_bytes());
    assert_eq!(response.assert_status(200).text(), user);
    connection
}

#[test]
fn authenticated_connection_serves_only_its_own_client() {
    for (backend_count, route) in [(1, "session = 'off'"), (3, "session = 'auto'"), (2, "cache = {}")] {
        let closed_login_count = Arc::default();
        let backends: Vec<_> = (0..backend_count).map(|_| start_backend(&closed_login_count)).collect();
        let servers: Vec<_> = backends.iter().map(Backend::url).collect();
        let proxy = ProxyProcess::start(&format!(
            "threads = 1\nupstreams.app.servers = {servers:?}\n[[routes]]\n{route}"
        ));
        let users = [("NTLM", "ada"), ("negotiate", "bob"), ("Kerberos", "eve")];
        let mut connections = users.map(|(scheme, user)| log_in(&proxy, scheme, user, &get("/")));
        for _ in 0..3 {
            get("/").send_to(&proxy).assert_status(401);
            for (connection, (_, user)) in connections.iter_mut().zip(users) {
                let response = connection.send_request(get("/").to_bytes()).assert_status(200);
                assert_eq!(
                    (&*response.text(), response.header("cache-control")),
                    (user, Some("private, max-age=60"))
                );
            }
        }
        // The shared pool never sends a POST on a connection that has been idle for a second.
        sleep_for(1100);
        assert_eq!(connections[0].send_request(post("/").to_bytes()).text(), "ada");
        drop(connections);
        wait_until("the upstream connections to close", || closed_login_count.load(SeqCst) == 3);
    }
}

#[test]
fn other_client_on_a_load_balancer_connection_is_not_authenticated() {
    let backend = start_backend(&Arc::default());
    let proxy = ProxyProcess::start(&format!(
        "trusted_proxies = ['127.0.0.1']\nupstreams.app.servers = {:?}",
        backend.url()
    ));
    let [ada, other] = ["192.0.2.1", "192.0.2.2"].map(|address| get("/").header("X-Forwarded-For", address));
    let mut connection = log_in(&proxy, "NTLM", "ada", &ada);
    connection.send_request(other.to_bytes()).assert_status(401);
    assert_eq!(connection.send_request(ada.to_bytes()).text(), "ada");
}

#[test]
fn closed_upstream_connection_gets_a_new_challenge() {
    let mut backend = start_backend(&Arc::default());
    let proxy = ProxyProcess::start_with_backends(&[&backend], "");
    let mut connection = log_in(&proxy, "NTLM", "ada", &get("/"));
    backend.stop();
    backend.start();
    connection.send_request(post("/").to_bytes()).assert_status(401);
}
