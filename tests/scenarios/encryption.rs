//! Encryption at rest.

use serde_json::json;

use crate::support::*;

const SETTINGS: &str = "session.vault.cookies = 'app'\n[[routes]]\npath = '/app'\nhandle = true";

fn restart_with_keys(env: &mut TestEnvironment, keys: &[u8], browser: &mut Browser) {
    let keys = encode_keys(keys);
    env.proxies = [(); 2].map(|()| {
        ProxyProcess::spawn(
            &env.directory,
            ProxyProcess::build_command(&env.directory, &env.config).env("SESSIONGATE_KEYS", &keys),
        )
    });
    browser.proxy_addresses = env.new_browser().proxy_addresses;
}

test_each_store!(
    store_holds_no_plaintext_and_writes_stay_atomic,
    keys_can_be_added_and_rotated,
    login_reencrypts_with_the_newest_key
);

fn store_holds_no_plaintext_and_writes_stay_atomic(store_kind: StoreKind) {
    let mut env = TestEnvironment::start_with_settings(store_kind, SETTINGS);
    let mut browser = env.new_browser();
    restart_with_keys(&mut env, &[1], &mut browser);
    let mut events = EventStream::subscribe(&env.proxies[0]);
    browser.send_ok(
        post("/")
            .session_login("ada")
            .session_set(json!({"s3cret-name": "s3cret-value"}))
            .response_header("Set-Cookie", "app=s3cret-cookie"),
    );
    let upstream_request = browser.send_ok(get("/app")).get_echoed_request();
    let call_session_api = |request: RequestBuilder| {
        request
            .bearer(upstream_request.header("x-session-handle").unwrap())
            .send_to(env.proxies[0].admin_address)
    };
    call_session_api(build_request("PUT", "/v1/session/blobs/b").body("s3cret-blob")).assert_status(204);
    assert_eq!(
        (call_session_api(get("/v1/session/blobs/b")).text().as_str(), upstream_request.header("cookie")),
        ("s3cret-blob", Some("app=s3cret-cookie"))
    );
    run_in_parallel(16, |tab| {
        let mut browser = browser.clone();
        (0..5).for_each(|_| {
            drop(browser.send_ok(post("/").session_add(json!({"n": 1})).session_push(json!({"tabs": tab}))))
        });
    });
    assert!(!env.dump_store().contains("s3cret"));
    browser.send_ok(post("/").session_control("destroy"));
    let data = events.wait_for_event("destroyed")["data"].take();
    assert_eq!(
        (&data["n"], data["tabs"].as_array().unwrap().len(), &data["s3cret-name"]),
        (&json!(80), 16, &json!("s3cret-value"))
    );
    assert!(!env.dump_store().contains("s3cret"));
}

fn keys_can_be_added_and_rotated(store_kind: StoreKind) {
    let mut env = TestEnvironment::start_with_settings(store_kind, SETTINGS);
    let mut browser = env.new_browser();
    browser.send_ok(post("/").session_login("ada").session_set(json!({"n": 0, "kept": true})));
    for (index, keys) in [&[1][..], &[2, 1], &[2]].into_iter().enumerate() {
        restart_with_keys(&mut env, keys, &mut browser);
        assert_eq!(
            browser.send_ok(post("/").session_add(json!({"n": 1}))).session_data(),
            json!({"n": index, "kept": true})
        );
    }
    for keys in [&[1][..], &[]] {
        restart_with_keys(&mut env, keys, &mut browser);
        assert_eq!(browser.send(get("/")).assert_status(503).set_cookie_header(), None);
        env.expect_error("a key that this proxy does not have");
    }
    assert_eq!(
        env.call_admin_api(get("/v1/sessions")).assert_status(200).json()["sessions"][0]["data"],
        json!(null)
    );
    assert_eq!(env.call_admin_api(build_request("DELETE", "/v1/sessions?user=ada")).json()["revoked"], 1);
}

/// A login restarts the session's lifetime, so the session would otherwise outlive the old key.
fn login_reencrypts_with_the_newest_key(store_kind: StoreKind) {
    let mut env = TestEnvironment::start_with_settings(store_kind, SETTINGS);
    let mut browser = env.new_browser();
    restart_with_keys(&mut env, &[1], &mut browser);
    browser.send_ok(post("/").session_login("ada").session_set(json!({"kept": true})));
    restart_with_keys(&mut env, &[2, 1], &mut browser);
    browser.send_ok(post("/").session_login("ada"));
    restart_with_keys(&mut env, &[2], &mut browser);
    assert_eq!(browser.get_session().session_data(), json!({"kept": true}));
}

test_each_store!(blobs_are_encrypted_without_keys_and_survive_token_changes);

fn blobs_are_encrypted_without_keys_and_survive_token_changes(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, "[[routes]]\npath = '/app'\nhandle = true");
    let call_session_api = |browser: &mut Browser, request: RequestBuilder| {
        let handle = browser.send_ok(get("/app")).session_handle();
        request.bearer(&handle).send_to(env.proxies[0].admin_address)
    };
    for first_path in ["/app", "/"] {
        let mut browser = env.new_browser();
        browser.send_ok(get(first_path));
        let early_rotation = browser.send_and_hold(get("/").session_control("rotate"));
        call_session_api(&mut browser, build_request("PUT", "/v1/session/blobs/b").body("s3cret"))
            .assert_status(204);
        browser.store_cookie(&early_rotation.release());
        for request in [
            get("/").session_control("renew"),
            post("/").session_login("ada"),
            post("/").session_login("bob").session_control("keep-blobs"),
        ] {
            browser.send_ok(request);
            assert_eq!(
                call_session_api(&mut browser, get("/v1/session/blobs/b")).text(),
                "s3cret",
                "{first_path}"
            );
        }
    }
    assert!(!env.dump_store().contains("s3cret"));
}
