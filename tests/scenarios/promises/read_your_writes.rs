use serde_json::json;

use crate::support::*;

test_each_store!(
    write_is_visible_at_the_other_proxy,
    logout_is_visible_at_every_proxy,
    write_survives_a_proxy_kill,
    write_commits_after_client_disconnect
);

fn write_is_visible_at_the_other_proxy(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    run_in_parallel(4, |_| {
        let mut browser = env.new_browser();
        browser.send_ok(get("/").session_set(json!({"n": 0})));
        for n in 1..50 {
            assert_eq!(
                browser.send_ok(get("/").session_set(json!({"n": n}))).session_data(),
                json!({"n": n - 1})
            );
        }
    });
    assert!(env.backends.iter().all(|backend| backend.request_count() > 0));
}

fn logout_is_visible_at_every_proxy(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    for control in ["logout", "destroy"].repeat(10) {
        let mut browser = env.new_browser();
        browser.send_ok(get("/").session_login("ada"));
        let old_cookie = browser.cookie.clone();
        env.proxies
            .iter()
            .for_each(|proxy| drop(get("/account").cookie(&old_cookie).send_to(proxy).assert_status(200)));
        browser.send_ok(get("/").session_control(control));
        env.proxies
            .iter()
            .for_each(|proxy| drop(get("/account").cookie(&old_cookie).send_to(proxy).assert_status(401)));
        browser.send(get("/account")).assert_status(401);
    }
}

fn write_survives_a_proxy_kill(store_kind: StoreKind) {
    let mut env = TestEnvironment::start(store_kind);
    let mut browser = env.new_browser();
    for count in 1..=5 {
        browser.send_ok(post("/").session_add(json!({"count": 1})));
        env.proxies.iter_mut().for_each(|proxy| proxy.kill());
        env.proxies = [(); 2].map(|()| ProxyProcess::start_in_directory(&env.directory, &env.config));
        browser = Browser { cookie: browser.cookie, ..env.new_browser() };
        assert_eq!(browser.get_session().session_data(), json!({"count": count}));
    }
}

fn write_commits_after_client_disconnect(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_login("ada"));
    let mut send_and_disconnect = |request: RequestBuilder| {
        let mut held_request = browser.send_and_hold(request);
        held_request.disconnect_client();
        // The test cannot observe when the proxy detects the disconnect, and both orders must work.
        sleep_for(200);
    };
    send_and_disconnect(get("/").session_control("destroy"));
    wait_until("the logout", || get("/account").cookie(&browser.cookie).send_to(&env).status() == 401);

    browser.send_ok(get("/").session_login("ada"));
    let mut held_request = browser.send_and_hold(post("/").session_add(json!({"cart": 1})));
    held_request.disconnect_client();
    sleep_for(200);
    drop(held_request);
    wait_until("the write", || browser.get_session().session_data() == json!({"cart": 1}));
}
