use serde_json::json;

use crate::support::*;

test_each_store!(
    old_token_is_rejected_immediately,
    requests_in_flight_still_commit,
    duplicate_login_gets_its_own_session,
    only_the_same_user_inherits_data_through_the_old_token,
    different_user_gets_an_empty_session
);

fn start_guest_with_cart(env: &TestEnvironment) -> Browser {
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_set(json!({"cart": 1})));
    browser
}

fn old_token_is_rejected_immediately(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = start_guest_with_cart(&env);
    let mut old_token_browser = browser.clone();
    let id = browser.send_ok(post("/").session_login("ada")).session_id();
    assert_ne!(browser.cookie, old_token_browser.cookie);

    let old_token_response = old_token_browser.get_session();
    assert_eq!(
        (
            old_token_response.session_id(),
            old_token_response.session_user(),
            old_token_response.session_data(),
            old_token_response.set_cookie_header()
        ),
        (None, None, json!(null), None)
    );
    old_token_browser.send(get("/account")).assert_status(401);
    for request in [
        get("/").session_set(json!({"cart": 9})),
        get("/").session_control("destroy"),
        get("/").session_control("logout"),
    ] {
        assert_eq!(old_token_browser.send(request).assert_status(409).set_cookie_header(), None);
    }
    assert_eq!(env.get_miss_count("rotated"), 5.0);
    let new_token_response = browser.get_session();
    assert_eq!(
        (
            new_token_response.session_id(),
            new_token_response.session_user(),
            new_token_response.session_data()
        ),
        (id, Some("ada".into()), json!({"cart": 1}))
    );
}

#[test]
fn old_token_gets_a_new_session_after_the_grace_period() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let mut browser = start_guest_with_cart(&env);
    let mut old_token_browser = browser.clone();
    let start = std::time::Instant::now();
    let id = browser.send_ok(post("/").session_login("ada")).session_id();
    let new_session = wait_for("the grace period to end", || {
        sleep_for(200);
        Some(old_token_browser.get_session()).filter(|response| response.session_cookie().is_some())
    });
    assert!(start.elapsed().as_millis() >= 9_990);
    assert_ne!(new_session.session_id(), id);
    assert_eq!((new_session.session_user(), new_session.session_data()), (None, json!({})));
}

fn requests_in_flight_still_commit(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = start_guest_with_cart(&env);
    let write = browser.send_and_hold(post("/").session_add(json!({"cart": 1})));
    let rotation =
        browser.send_and_hold(post("/").session_control("rotate, remember=600").session_set(json!({"b": 1})));
    let destroy = browser.send_and_hold(post("/").session_control("destroy"));
    browser.send_ok(post("/").session_login("ada"));
    assert_eq!(write.release().assert_status(200).set_cookie_header(), None);
    assert_eq!(rotation.release().assert_status(200).set_cookie_header(), None);
    assert_eq!(browser.get_session().session_data(), json!({"cart": 2, "b": 1}));
    destroy.release().assert_status(200);
    browser.send(get("/account")).assert_status(401);
}

fn duplicate_login_gets_its_own_session(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut first = start_guest_with_cart(&env);
    let (mut in_flight, mut after) = (first.clone(), first.clone());
    let slow = in_flight.send_and_hold(post("/").session_login("ada"));
    first.send_ok(post("/").session_login("ada").session_set(json!({"secret": 1})));
    in_flight.store_cookie(&slow.release().assert_status(200));
    after.send_ok(post("/").session_login("ada"));

    let responses = [first.get_session(), in_flight.get_session(), after.get_session()];
    assert_eq!(
        responses.each_ref().map(HttpMessage::session_data),
        [json!({"cart": 1, "secret": 1}), json!({"cart": 1}), json!({"cart": 1, "secret": 1})]
    );
    assert!(responses.iter().all(|response| response.session_user().as_deref() == Some("ada")));
    assert_eq!(std::collections::BTreeSet::from(responses.map(|response| response.session_id())).len(), 3);
}

fn only_the_same_user_inherits_data_through_the_old_token(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = start_guest_with_cart(&env);
    let old = browser.clone();
    let id = browser.send_ok(post("/").session_login("ada")).session_id().unwrap();
    let log_in_with_old_token = |request: RequestBuilder| {
        let mut browser = old.clone();
        assert_eq!(browser.send_ok(request).session_data(), json!(null));
        browser.get_session().session_data()
    };
    assert_eq!(
        log_in_with_old_token(post("/").session_login("ada").session_set(json!({"b": 2}))),
        json!({"cart": 1, "b": 2})
    );
    assert_eq!(log_in_with_old_token(post("/").session_login("eve")), json!({}));
    assert_eq!(log_in_with_old_token(post("/").session_login("ada").session_control("destroy")), json!({}));
    assert_eq!(browser.get_session().session_data(), json!({"cart": 1}));

    let in_flight = old.clone().send_and_hold(post("/").session_login("ada"));
    env.call_admin_api(build_request("DELETE", &format!("/v1/sessions/{id}"))).assert_status(204);
    browser.store_cookie(&in_flight.release());
    assert_eq!(browser.get_session().session_data(), json!({}));
}

/// Responds to `/login` with a login header and the truncated body `body_start`, and closes the
/// connection. Echoes other requests.
fn start_truncating_backend(framing: &'static str, body_start: String) -> Backend {
    Backend::start_with_handler(move |mut connection| {
        loop {
            let request = connection.read_message()?;
            if request.target() == "/login" {
                return connection.try_send(format!(
                    "HTTP/1.1 200 OK\r\nX-Session-Login: ada\r\n{framing}\r\n\r\n{body_start}"
                ));
            }
            Backend::send_echo_response("app", &request, &mut connection)?;
        }
    })
}

#[test]
fn new_cookie_is_delivered_when_the_body_is_truncated() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for (framing, body_start) in [
        ("Content-Length: 100", "half".into()),
        ("Content-Length: 100", String::new()),
        ("Content-Length: 90000", "x".repeat(20_000)),
        ("Transfer-Encoding: chunked", "4\r\nhalf\r\n".into()),
        ("Transfer-Encoding: chunked", "no size\r\n".into()),
    ] {
        let backend = start_truncating_backend(framing, body_start);
        let proxy = ProxyProcess::start_with_backends(&[&backend], "");
        proxy.allow_error("truncated");
        let log_in_by_http1 = |cookie: &str| {
            let mut connection = RawConnection::connect(proxy.address);
            let head = connection.send(post("/login").cookie(cookie).to_bytes()).read_head().unwrap();
            assert!(connection.read_body(head.clone()).is_err());
            head.session_cookie().unwrap()
        };
        let log_in_by_http2 = |cookie: &str| {
            runtime.block_on(async {
                let request = http::Request::post("http://app.test/login").header("cookie", cookie);
                let mut sender = connect_http2(proxy.address).await;
                let (head, body) =
                    sender.send_request(request.body("".into()).unwrap()).await.unwrap().into_parts();
                assert!(http_body_util::BodyExt::collect(body).await.is_err());
                head.headers["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned()
            })
        };
        for log_in in [&log_in_by_http1 as &dyn Fn(&str) -> String, &log_in_by_http2] {
            let guest_cookie =
                get("/").session_set(json!({"cart": 1})).send_to(&proxy).session_cookie().unwrap();
            let response = get("/").cookie(&log_in(&guest_cookie)).send_to(&proxy);
            assert_eq!(
                (response.session_user(), response.session_data()),
                (Some("ada".into()), json!({"cart": 1})),
                "{framing}"
            );
        }
    }
}

fn different_user_gets_an_empty_session(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    for logs_out_first in [false, true] {
        let mut browser = start_guest_with_cart(&env);
        let id = browser.send_ok(post("/").session_login("ada")).session_id();
        if logs_out_first {
            browser.send_ok(post("/").session_control("logout"));
        }
        let mut old = browser.clone();
        let held_write = old.send_and_hold(post("/").session_set(json!({"of": "ada"})));
        browser.send_ok(post("/").session_login("bob").session_set(json!({"of": "bob"})));
        assert_eq!(held_write.release().assert_status(409).set_cookie_header(), None);
        assert_eq!(old.get_session().set_cookie_header(), None);
        let response = browser.get_session();
        assert_ne!(response.session_id(), id);
        assert_eq!(
            (response.session_user(), response.session_data()),
            (Some("bob".into()), json!({"of": "bob"}))
        );
    }
}
