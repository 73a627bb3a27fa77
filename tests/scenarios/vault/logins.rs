//! Login cookies in the vault: session fixation, apps that re-sign their cookie on each response, logout
//! and user extraction.

use std::sync::Mutex;

use serde_json::json;

use super::{VAULT_SETTINGS, build_set_cookie_request, get_upstream_cookies, sort_cookies};
use crate::support::*;

test_each_store!(
    earlier_token_never_receives_a_later_cookie_value,
    cookie_signed_on_each_response_works_with_parallel_requests,
    in_flight_login_is_not_written_to_a_session_rotated_by_another_client,
    login_cookie_user_is_listed_and_revoked,
);

const WORDPRESS_SETTINGS: &str = "session.vault.cookies = ['wordpress_*', 'cart']";

fn start_guest(env: &TestEnvironment, lines: &[&str]) -> Browser {
    let mut browser = env.new_browser();
    browser.send_ok(build_set_cookie_request(lines, "/"));
    browser
}

fn earlier_token_never_receives_a_later_cookie_value(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, VAULT_SETTINGS);
    let mut victim = start_guest(&env, &["DW1x=guest"]);
    let mut attacker = victim.clone();
    let id = victim.send_ok(build_set_cookie_request(&["DW1x=user"], "/")).session_id();
    assert_ne!(victim.cookie, attacker.cookie);
    assert_eq!(get_upstream_cookies(&mut victim, get("/")), "DW1x=user");
    for request in
        [get("/"), get("/").session_control("renew"), build_set_cookie_request(&["DW1x=guest"], "/")]
    {
        assert_eq!(get_upstream_cookies(&mut attacker, request), "DW1x=guest");
    }
    let mut descendant = attacker.clone();
    descendant.send_ok(build_set_cookie_request(&["DW1x=signed-guest"], "/"));
    assert_eq!(get_upstream_cookies(&mut victim, get("/")), "DW1x=user");

    let response = wait_for("the earlier token to expire", || {
        sleep_for(200);
        Some(attacker.get_session()).filter(|response| response.session_id() != id)
    });
    assert_eq!(response.get_echoed_request().header("cookie"), None);
    assert_eq!(get_upstream_cookies(&mut victim, get("/")), "DW1x=user");
    assert_eq!(get_upstream_cookies(&mut descendant, get("/")), "DW1x=signed-guest");
}

#[test]
fn credential_like_cookie_is_bound_to_the_token_without_login_cookies() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, "session.vault.cookies = ['*']");
    for (name, attributes) in [("JSESSIONID", ""), ("DokuWiki", "; HttpOnly")] {
        for guest_cookies in [vec![], vec![format!("{name}=guest")]] {
            let lines: Vec<_> = guest_cookies.iter().map(String::as_str).collect();
            let mut victim = start_guest(&env, &lines);
            let mut attacker = victim.clone();
            victim.send_ok(build_set_cookie_request(&[&format!("{name}=ada{attributes}")], "/"));
            attacker.send_ok(build_set_cookie_request(&["theme=dark"], "/"));
            let expected = [&lines[..], &["theme=dark"]].concat().join("; ");
            assert_eq!(sort_cookies(&get_upstream_cookies(&mut attacker, get("/"))), sort_cookies(&expected));
            assert_eq!(get_upstream_cookies(&mut victim, get("/")), format!("{name}=ada; theme=dark"));

            let mut before_deletion = victim.clone();
            victim.send_ok(build_set_cookie_request(&[&format!("{name}=; Max-Age=0")], "/"));
            assert_eq!(
                [&mut victim, &mut before_deletion].map(|browser| get_upstream_cookies(browser, get("/"))),
                ["theme=dark"; 2]
            );
        }
    }
}

#[test]
fn delayed_token_stays_valid_and_lost_token_does_not_block_renewal() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, VAULT_SETTINGS);
    let mut first = start_guest(&env, &["DW1x=0"]);
    let (mut late, mut early) = (first.clone(), first.clone());
    late.send_ok(build_set_cookie_request(&["DW1x=late"], "/"));
    early.send_ok(build_set_cookie_request(&["DW1x=early"], "/"));
    assert_eq!(get_upstream_cookies(&mut early, get("/")), "DW1x=early");
    assert_eq!(get_upstream_cookies(&mut late, get("/")), "DW1x=late");
    let mut lost = start_guest(&env, &["DW1x=0"]);
    lost.clone().send_ok(build_set_cookie_request(&["DW1x=lost"], "/"));

    wait_until("the first token to expire", || {
        sleep_for(200);
        get_upstream_cookies(&mut first, get("/")).is_empty()
    });
    assert_eq!(get_upstream_cookies(&mut late, get("/")), "DW1x=late");
    wait_until("a renewal", || lost.send_ok(get("/").session_control("renew")).session_cookie().is_some());
    assert_eq!(get_upstream_cookies(&mut lost, get("/")), "DW1x=0");
}

fn cookie_signed_on_each_response_works_with_parallel_requests(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, VAULT_SETTINGS);
    let mut browser = start_guest(&env, &["DW1x=ada.0"]);
    let id = browser.get_session().session_id();
    let jar = Mutex::new(browser.cookie.clone());
    run_in_parallel(8, |tab| {
        for round in 0..10 {
            let lines = [&*format!("DW1x=ada.{tab}.{round}"), &format!("app_{tab}={round}")];
            let cookie = jar.lock().unwrap().clone();
            let response = build_set_cookie_request(&lines, "/")
                .session_add(json!({"n": 1}))
                .cookie(&cookie)
                .send_to(&env.proxies[tab % 2])
                .assert_status(200);
            assert_eq!(response.session_id(), id);
            assert!(response.get_echoed_request().header("cookie").unwrap().contains("DW1x=ada."));
            // The browser cancels some requests, and so never sees their cookies.
            if round % 3 != 2 {
                *jar.lock().unwrap() = response.session_cookie().unwrap();
            }
        }
    });
    browser.cookie = jar.into_inner().unwrap();
    assert_eq!(browser.get_session().session_data(), json!({"n": 80}));
    assert_eq!(get_upstream_cookies(&mut browser, get("/")).matches("=9").count(), 8);

    // As in a browser, the last response determines the value.
    let slow = browser.send_and_hold(build_set_cookie_request(&["DW1x=slow"], "/"));
    browser.send_ok(build_set_cookie_request(&["DW1x=fast"], "/"));
    browser.store_cookie(&slow.release());
    assert!(get_upstream_cookies(&mut browser, get("/")).contains("DW1x=slow"));

    let late = browser.send_and_hold(build_set_cookie_request(&["DW1x=late"], "/"));
    let mut before_logout = browser.clone();
    browser.send_ok(build_set_cookie_request(&["DW1x=; Max-Age=0"], "/"));
    assert_eq!(late.release().assert_status(200).set_cookie_header(), None);
    assert!(!get_upstream_cookies(&mut browser, get("/")).contains("DW1x"));
    for request in [get("/"), post("/").header("Status", 422), post("/").header("Sec-Fetch-Mode", "cors")] {
        assert_eq!(
            before_logout
                .send(request.response_header("Set-Cookie", "DW1x=guest"))
                .assert_status(409)
                .set_cookie_header(),
            None
        );
    }
    before_logout.send_ok(post("/").response_header("Set-Cookie", "DW1x=ada"));
    assert_eq!(get_upstream_cookies(&mut before_logout, get("/")), "DW1x=ada");
}

#[test]
fn record_size_stays_bounded_and_a_user_change_invalidates_all_tokens() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, VAULT_SETTINGS);
    let mut browser = env.new_browser();
    browser.send_ok(post("/").session_login("ada"));
    let mut first = browser.clone();
    (0..200)
        .for_each(|round| drop(browser.send_ok(build_set_cookie_request(&[&format!("DW1x={round}")], "/"))));
    assert_eq!(get_upstream_cookies(&mut browser, get("/")), "DW1x=199");
    let record = StoredRecord::read(env.redis(), &browser.get_session().session_id().unwrap());
    assert!(
        (1..=130)
            .contains(&record.list_fields(b'n').iter().filter(|name| name.starts_with(b"token:")).count())
    );
    assert_eq!(first.get_session().session_user(), None);

    let large = format!("DW1x={}", "x".repeat(20_000));
    let mut queued = browser.clone();
    (0..40).for_each(|round| {
        drop(queued.clone().send_ok(build_set_cookie_request(&[&format!("{large}{round}")], "/")))
    });
    assert_eq!(get_upstream_cookies(&mut queued, get("/")), "DW1x=199");
    let key = build_session_key(&queued.get_session().session_id().unwrap());
    assert!((1..300_000).contains(&env.redis().run_command::<usize>(&["STRLEN", &key])));
    browser = queued;

    let mut old = browser.clone();
    browser.send_ok(post("/").session_login("bob"));
    let response = old.get_session();
    assert_eq!((response.session_id(), response.set_cookie_header()), (None, None));
}

fn in_flight_login_is_not_written_to_a_session_rotated_by_another_client(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, VAULT_SETTINGS);
    let mut victim = start_guest(&env, &["app_cart=1"]);
    let mut attacker = victim.clone();
    let login = victim.send_and_hold(build_set_cookie_request(&["DW1x=victim"], "/"));
    attacker.send_ok(get("/").session_control("rotate"));
    victim.store_cookie(&login.release().assert_status(200));
    assert_eq!(get_upstream_cookies(&mut attacker, get("/")), "app_cart=1");
    assert_eq!(
        sort_cookies(&get_upstream_cookies(&mut victim, get("/"))),
        sort_cookies("app_cart=1; DW1x=victim")
    );
}

#[test]
fn logout_applies_after_client_disconnect_or_with_an_empty_cookie_value() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, VAULT_SETTINGS);
    let mut browser = start_guest(&env, &["DW1x=ada"]);
    let mut logout = browser.send_and_hold(post("/").response_header("Set-Cookie", "DW1x=; Max-Age=0"));
    logout.disconnect_client();
    wait_until("the proxy to detect the disconnect", || {
        env.proxies.iter().all(|proxy| proxy.get_metric("connections") <= 1.0)
    });
    sleep_for(100);
    drop(logout);
    wait_until("the logout", || get_upstream_cookies(&mut browser, get("/")).is_empty());

    let mut browser = start_guest(&env, &["DW1x=ada"]);
    let mut old = browser.clone();
    browser.send_ok(build_set_cookie_request(&["DW1x="], "/"));
    assert_eq!(
        (get_upstream_cookies(&mut old, get("/")), get_upstream_cookies(&mut browser, get("/"))),
        (String::new(), String::new())
    );
}

fn list_users(env: &TestEnvironment) -> Vec<String> {
    let sessions = env.proxies[1].list_sessions("");
    let mut users: Vec<_> =
        sessions.iter().filter_map(|session| session["user"].as_str().map(String::from)).collect();
    users.sort();
    users
}

fn login_cookie_user_is_listed_and_revoked(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, WORDPRESS_SETTINGS);
    let log_in = |user: &str| {
        post("/").response_header("Set-Cookie", format!("wordpress_logged_in_1f={user}%7C1799%7Csignature"))
    };
    let (mut first, mut second) = (env.new_browser(), start_guest(&env, &["cart=1"]));
    let mut double_click = second.clone();
    first.send_ok(log_in("ada%20l"));
    second.send_ok(log_in("ada%20l"));
    double_click.send_ok(log_in("ada%20l"));
    assert!(get_upstream_cookies(&mut double_click, get("/")).contains("cart=1"));
    assert_eq!(list_users(&env), ["ada l"; 3]);
    first.send(get("/account")).assert_status(401);

    let mut before_switch = second.clone();
    second.send_ok(log_in("bob"));
    assert_eq!(before_switch.get_session().session_id(), None);
    double_click.send_ok(build_set_cookie_request(&["wordpress_logged_in_1f=%20; Max-Age=0"], "/"));
    assert_eq!(list_users(&env), ["ada l", "bob"]);

    assert_eq!(
        env.call_admin_api(build_request("DELETE", "/v1/sessions?user=ada+l")).json(),
        json!({"revoked": 1, "without_user": 1})
    );
    assert_eq!(get_upstream_cookies(&mut first, get("/")), "");
    assert!(get_upstream_cookies(&mut second, get("/")).contains("=bob%7C"));
}

#[test]
fn login_that_predates_user_cookie_is_listed_on_its_next_request() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, VAULT_SETTINGS);
    let mut browser = start_guest(&env, &["DW1x=0JfQvtGP%7C1%7Csecret"]);
    let config =
        env.config.replace("['DW*x'] }", "['DW*x'], user_cookie = 'DW*', user_encoding = 'base64' }");
    env.proxies.iter().for_each(|proxy| proxy.reload(&config));
    browser.get_session();
    assert_eq!(list_users(&env), ["Зоя"]);
}
