//! Cutover: the vault adopts the app cookies that browsers already hold.

use serde_json::json;

use super::{build_set_cookie_request, get_upstream_cookies};
use crate::support::*;

test_each_store!(
    browser_cookie_is_rejected_after_its_session_ended,
    user_revocation_covers_browser_cookies,
    cutover_period_expires
);

const CUTOVER_SETTINGS: &str =
    "session.vault = { cookies = ['app_*'], login_cookies = ['auth'], cutover = true }";

const CUTOVER_WITH_USER_SETTINGS: &str = "session.vault = { user_cookie = 'auth', cutover = true }";

fn list_cookie_deletions(response: &HttpMessage) -> Vec<&str> {
    response.header_values("set-cookie").into_iter().filter(|line| !line.starts_with("sessiongate")).collect()
}

#[test]
fn browser_cookie_is_kept_until_the_backend_sets_it_again() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, CUTOVER_SETTINGS);
    let mut browser = env.new_browser();
    let first = browser.send_ok(get("/").cookie("auth=old; other=1"));
    assert_eq!(
        (first.get_echoed_request().header("cookie"), list_cookie_deletions(&first)),
        (Some("auth=old; other=1"), vec![])
    );
    assert!(!first.set_cookie_header().unwrap().contains("Max-Age"));
    assert_eq!(get_upstream_cookies(&mut browser, get("/").cookie("auth=stale")), "auth=old");
    assert!(!env.dump_store().contains("auth=old"));

    // A browser restart drops the proxy's session cookie and keeps the app's persistent cookie.
    let mut browser = env.new_browser();
    assert_eq!(get_upstream_cookies(&mut browser, get("/").cookie("auth=old")), "auth=old");
    let line = "auth=new; Path=/wiki; Domain=app.test; Max-Age=604800";
    let response = browser.send_ok(build_set_cookie_request(&[line], "/wiki").cookie("auth=old"));
    assert_eq!(
        list_cookie_deletions(&response),
        ["auth=; Path=/wiki; Domain=app.test; Max-Age=0", "auth=; Path=/; Max-Age=0"]
    );
    assert!(response.set_cookie_header().unwrap().contains("Max-Age=6048"));
    assert_eq!(get_upstream_cookies(&mut browser, get("/wiki")), "auth=new");
}

#[test]
fn fixated_token_does_not_receive_the_adopted_cookie() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, CUTOVER_SETTINGS);
    let mut attacker = env.new_browser();
    attacker.get_session();
    assert_eq!(get_upstream_cookies(&mut attacker.clone(), get("/").cookie("auth=victim")), "auth=victim");
    assert_eq!(get_upstream_cookies(&mut attacker, get("/")), "");
}

fn browser_cookie_is_rejected_after_its_session_ended(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, CUTOVER_SETTINGS);
    for termination in ["revocation", "destroy", "deletion"] {
        let app_cookies =
            format!("auth={termination}; app_id=0123456789abcdef-{termination}; app_language=en");
        let mut browsers = run_in_parallel(4, |_| {
            let mut browser = env.new_browser();
            assert_eq!(get_upstream_cookies(&mut browser, get("/").cookie(&app_cookies)), app_cookies);
            browser
        });
        let id = browsers[0].get_session().session_id().unwrap();
        match termination {
            "revocation" => {
                env.call_admin_api(build_request("DELETE", &format!("/v1/sessions/{id}"))).assert_status(204)
            }
            "destroy" => browsers[0].send_ok(post("/").session_control("destroy")),
            _ => browsers[0].send_ok(build_set_cookie_request(&["auth=; Path=/wiki; Max-Age=0"], "/wiki")),
        };
        assert!(
            !get_upstream_cookies(&mut browsers[0], get("/").cookie(&app_cookies)).contains("auth"),
            "{termination}"
        );

        let response = env.new_browser().send_ok(get("/").cookie(&app_cookies));
        assert_eq!(response.get_echoed_request().header("cookie"), Some("app_language=en"), "{termination}");
        assert_eq!(
            list_cookie_deletions(&response),
            ["auth=; Path=/; Max-Age=0", "app_id=; Path=/; Max-Age=0"]
        );
        let reencoded = format!("auth=\"{}\"", termination.replace('e', "%65"));
        assert_eq!(get_upstream_cookies(&mut env.new_browser(), get("/").cookie(&reencoded)), "");
        assert_eq!(get_upstream_cookies(&mut env.new_browser(), get("/static").cookie(&app_cookies)), "");
    }
}

fn user_revocation_covers_browser_cookies(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, CUTOVER_WITH_USER_SETTINGS);
    let [mut listed, mut provisional, mut other_user] = ["ada|1", "ada|2", "bob|1"].map(|value| {
        let mut browser = env.new_browser();
        browser.send_ok(get("/").cookie(&format!("auth={value}")));
        browser
    });
    assert_eq!(env.call_admin_api(get("/v1/sessions")).json()["sessions"], json!([]));
    listed.get_session();
    assert_eq!(env.call_admin_api(build_request("DELETE", "/v1/sessions?user=ada")).json()["revoked"], 1);
    for browser in [&mut listed, &mut provisional, &mut env.new_browser()] {
        assert_eq!(get_upstream_cookies(browser, get("/").cookie("auth=ada|3")), "");
    }
    assert_eq!(get_upstream_cookies(&mut other_user, get("/")), "auth=bob|1");
    listed.send_ok(build_set_cookie_request(&["auth=ada|4"], "/"));
    assert_eq!(get_upstream_cookies(&mut listed, get("/")), "auth=ada|4");
}

#[test]
fn forged_browser_cookie_evicts_no_real_login() {
    let env = TestEnvironment::start_with_settings(
        StoreKind::Redis,
        &format!("session.max_per_user = 2\n{CUTOVER_WITH_USER_SETTINGS}"),
    );
    let [mut real, mut forged] = [env.new_browser(), env.new_browser()];
    real.send_ok(build_set_cookie_request(&["auth=ada|1"], "/"));
    forged.send_ok(get("/").cookie("auth=ada|forged"));
    forged.get_session();
    env.new_browser().send_ok(build_set_cookie_request(&["auth=ada|2"], "/"));
    assert_eq!(
        (get_upstream_cookies(&mut real, get("/")), get_upstream_cookies(&mut forged, get("/"))),
        ("auth=ada|1".into(), String::new())
    );
}

fn cutover_period_expires(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(
        store_kind,
        &format!("session.max_remember = '1s'\n{CUTOVER_SETTINGS}"),
    );
    let mut browser = env.new_browser();
    assert_eq!(get_upstream_cookies(&mut browser, get("/").cookie("auth=early")), "auth=early");
    wait_until("the end of the cutover", || {
        get_upstream_cookies(&mut env.new_browser(), get("/").cookie("auth=late")).is_empty()
    });
    assert_eq!(get_upstream_cookies(&mut browser, get("/").cookie("auth=early")), "auth=early");
}

#[test]
fn logout_in_the_first_request_or_by_a_new_value_revokes_the_browser_cookie() {
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, CUTOVER_SETTINGS);
    let is_adopted = |app_cookie: &str| {
        !get_upstream_cookies(&mut env.new_browser(), get("/").cookie(app_cookie)).is_empty()
    };
    let logouts = [
        build_set_cookie_request(&["auth=; Max-Age=0"], "/"),
        get("/").session_control("destroy"),
        get("/").session_control("logout"),
    ];
    for (index, logout) in logouts.into_iter().enumerate() {
        env.new_browser().send_ok(logout.cookie(&format!("auth={index}")));
        assert!(!is_adopted(&format!("auth={index}")), "{index}");
    }
    let mut browser = env.new_browser();
    browser.send_ok(build_set_cookie_request(&["auth=signed"], "/").cookie("auth=old"));
    assert!(is_adopted("auth=old"));
    sleep_for(10_000);
    browser.send_ok(build_set_cookie_request(&["auth=guest"], "/"));
    assert!(!is_adopted("auth=old"));
}

#[test]
fn value_shared_by_all_users_survives_one_logout() {
    let env = TestEnvironment::start_with_settings(
        StoreKind::Redis,
        &CUTOVER_SETTINGS.replace("['auth']", "['auth', 'logged_in']"),
    );
    env.new_browser()
        .send_ok(get("/").session_control("destroy").cookie("auth=ada-0123456789abcdef; logged_in=yes"));
    let app_cookies = "auth=bob-0123456789abcdef; logged_in=yes";
    assert_eq!(get_upstream_cookies(&mut env.new_browser(), get("/").cookie(app_cookies)), app_cookies);
}

#[test]
fn cookie_of_a_second_user_is_not_adopted() {
    let env = TestEnvironment::start_with_settings(
        StoreKind::Redis,
        "session.vault = { cookies = ['wordpress_*'], cutover = true }",
    );
    let (decoy, stolen) = ("wordpress_logged_in_0=zed%7C1", "wordpress_logged_in_f=ada%7C1");
    let mut browser = env.new_browser();
    for _ in 0..2 {
        assert_eq!(get_upstream_cookies(&mut browser, get("/").cookie(&format!("{decoy}; {stolen}"))), decoy);
    }
    env.call_admin_api(build_request("DELETE", "/v1/sessions?user=ada")).assert_status(200);
    assert_eq!(get_upstream_cookies(&mut env.new_browser(), get("/").cookie("wordpress_sec_f=ada%7C1")), "");
}
