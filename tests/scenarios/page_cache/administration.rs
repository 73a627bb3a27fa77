//! The view ranking, purges and scheduled refreshes, through the admin API and the command line.

use std::time::Instant;

use serde_json::json;

use super::*;

test_each_store!(
    views_are_ranked_across_proxies_and_decay,
    purge_reaches_every_proxy,
    page_in_flight_during_a_purge_is_not_stored,
    scheduled_page_is_fetched_once_per_interval,
);

#[track_caller]
fn run_pages_command(env: &CacheEnvironment, arguments: &[&str]) -> String {
    let proxy = &env.proxies[1];
    let mut command = build_binary_command(&proxy.directory);
    command.arg("pages").args(arguments).args(["--admin", &proxy.admin_address.to_string()]);
    let output = command.env("SESSIONGATE_ADMIN_TOKEN", ADMIN_TOKEN).output().unwrap();
    stdout_text(&output) + &stderr_text(&output)
}

fn views_are_ranked_across_proxies_and_decay(store_kind: StoreKind) {
    let env = CacheEnvironment::start(store_kind, "cache.half_life = '1s'", "");
    env.origin.set_response_headers("/reset", &[("Cache-Control", "private, max-age=60")]);
    let mut ada = env.new_browser();
    ada.send_ok(post("/own").session_login("ada"));
    for (target, count) in [("/reset?token=secret", 1), ("/old", 64), ("/other", 4)] {
        (0..count).for_each(|_| drop(ada.send_ok(get(target))));
    }
    let get_ranking = || env.proxies[0].call_admin_api(get("/v1/pages")).json()["pages"].take();
    wait_until("the view counts", || {
        get_ranking()[1]["page"] == "app.test/other" && get_ranking()[0]["page"] == "app.test/old"
    });
    wait_until("the view counts to decay", || get_ranking()[0]["views"].as_f64() < Some(8.0));
    (0..24).for_each(|_| drop(env.send_request(get("/new?page=2"))));
    wait_until("a new top page", || get_ranking()[0]["page"] == "app.test/new?page=2");
    let listing = run_pages_command(&env, &["top"]);
    let names: Vec<_> = listing.lines().filter_map(|line| line.split_whitespace().nth(1)).collect();
    assert_eq!(names, ["PAGE", "app.test/new?page=2", "app.test/old", "app.test/other"]);
}

fn purge_reaches_every_proxy(store_kind: StoreKind) {
    let env = CacheEnvironment::start(store_kind, "", "");
    let requests =
        [get("/tea/%C3%A4"), get("/tea/b?c=d"), get("/tea/b").header("Host", "Other.test:443"), get("/mug")];
    let purges: [(&[&str], _, _); 4] = [
        (&["https://app.test/tea/ä"], "purged 1 page\n", [2, 1, 1, 1]),
        (&["/tea/b"], "purged 1 page\n", [2, 1, 2, 1]),
        (&["--prefix", "http://APP.test/tea/"], "purged 2 pages\n", [3, 2, 2, 1]),
        (&["--prefix", "/", "--json"], "{\"purged\":4}\n", [4, 3, 3, 2]),
    ];
    for (arguments, expected_output, expected_numbers) in purges {
        requests.iter().for_each(|request| drop(env.warm_cache(request)));
        assert_eq!(run_pages_command(&env, &[&["purge"], arguments].concat()), expected_output);
        wait_until("the new pages", || {
            requests.each_ref().map(|request| response_number(&request.send_to(&env.proxies[0])))
                == expected_numbers
        });
        assert_eq!(
            requests.each_ref().map(|request| response_number(&request.send_to(&env.proxies[1]))),
            expected_numbers
        );
    }
    env.warm_cache(&get("/find?name=o'neil"));
    assert_eq!(run_pages_command(&env, &["purge", "app.test/find?name=o'neil"]), "purged 1 page\n");
    assert!(run_pages_command(&env, &["purge", "ftp://app.test/mug"]).contains("expected a URL"));
    env.proxies[0].call_admin_api(build_request("DELETE", "/v1/pages")).assert_status(400);
    build_request("DELETE", "/v1/pages?prefix=/").send_to(env.proxies[0].admin_address).assert_status(401);
}

fn page_in_flight_during_a_purge_is_not_stored(store_kind: StoreKind) {
    let env = CacheEnvironment::start(store_kind, "", "");
    env.origin.set_paused(true);
    let mut in_flight = RawConnection::connect(env.proxies[0].address);
    in_flight.send(get("/teapot").to_bytes());
    wait_until("the request", || env.origin.request_count("/teapot") == 1);
    run_pages_command(&env, &["purge", "--prefix", "/tea"]);
    env.origin.set_paused(false);
    assert_eq!(response_number(&in_flight.read_message().unwrap()), 1);
    assert_eq!(response_number(&get("/teapot").send_to(&env.proxies[1])), 2);
    wait_until("the new page", || response_number(&env.send_request(get("/teapot"))) >= 2);
}

fn scheduled_page_is_fetched_once_per_interval(store_kind: StoreKind) {
    let settings = "cache = { top = 1, refresh = { url = 'https://app.test/api/offers', interval = '1s' } }
        [[routes]]\npath = '/api'\nstrip_prefix = true\ncache = {}";
    let env = CacheEnvironment::start(store_kind, settings, "");
    env.origin.set_response_headers("/offers", &[("Vary", "Accept-Encoding")]);
    env.origin.set_response_headers("/row", &[("Cache-Control", "public, max-age=0"), ("Vary", "Origin")]);
    assert!(
        run_pages_command(&env, &["refresh", "http://app.test/row", "--every", "1h"]).contains("3600s  API")
    );
    let build_no_cache_request =
        |target| get(target).header("Accept-Encoding", "br").header("Cache-Control", "no-cache");
    let offers = env.warm_cache(&build_no_cache_request("/api/offers")).get_echoed_request();
    assert_eq!((offers.header("x-forwarded-proto"), offers.header("accept-encoding")), (Some("https"), None));
    wait_until("the first fetch of /row", || env.origin.request_count("/row") > 0);
    env.warm_cache(&build_no_cache_request("/row"));

    assert!(!is_hit(&env.send_request(get("/row").header("Origin", "https://other.test"))));
    let (start, initial_counts) =
        (Instant::now(), ["/offers", "/row"].map(|target| env.origin.request_count(target)));
    for proxy in &env.proxies {
        let initial_number = response_number(&build_no_cache_request("/api/offers").send_to(proxy));
        wait_until("two refreshes", || {
            let [offers, row] =
                ["/api/offers", "/row"].map(|target| build_no_cache_request(target).send_to(proxy));
            assert!(is_hit(&offers) && is_hit(&row));
            response_number(&offers) >= initial_number + 2
        });
    }
    assert!(
        env.origin.request_count("/offers") - initial_counts[0] <= start.elapsed().as_secs() as usize + 2
    );
    assert_eq!(env.origin.request_count("/row"), initial_counts[1]);
    run_pages_command(&env, &["purge", "/row"]);
    wait_until("the purged page to be refetched", || env.origin.request_count("/row") > initial_counts[1]);

    let invalid_schedules = [
        ("http://app.test/own", 9.0),
        ("/row", 9.0),
        ("http://app.test/row", 0.1),
        ("https://app.test/api/offers", 9.0),
    ];
    for (url, interval) in invalid_schedules {
        env.proxies[0]
            .call_admin_api(
                build_request("PUT", "/v1/pages/refresh").json(json!({"url": url, "interval": interval})),
            )
            .assert_status(400);
    }
    let remaining = run_pages_command(&env, &["refresh", "http://app.test/row", "--stop"]);
    sleep_for(1100);
    assert!(!is_hit(&env.send_request(get("/row"))));
    assert_eq!(remaining, "EVERY  FROM    URL\n1s     config  https://app.test/api/offers\n");
}

#[test]
fn scheduled_page_with_a_cookie_or_redirect_is_not_stored() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.origin.set_response_headers("/offers", &[MAX_AGE_60, ("Set-Cookie", "a=1")]);
    run_pages_command(&env, &["refresh", "http://app.test/offers", "--every", "1s"]);
    wait_until("the warning", || env.proxies.iter().any(|proxy| proxy.log().contains("sets a cookie")));
    assert_eq!(env.send_request(get("/offers")).header("age"), None);
    env.origin.set_response_headers("/moved", &[MAX_AGE_60, ("Status", "301")]);
    run_pages_command(&env, &["refresh", "http://app.test/moved", "--every", "1h"]);
    wait_until("the warning", || env.proxies.iter().any(|proxy| proxy.log().contains("status 301")));
    sleep_for(1100);
    assert_eq!(env.origin.request_count("/moved"), 1);
}

#[test]
fn check_rejects_invalid_cache_settings() {
    let cases = [
        ("routes = { cache = {}, handle = true }", "a response with a handle is never cached"),
        ("routes = { cache = {}, session = 'require' }", "a logged-in request bypasses the cache"),
        ("routes.cache = {}\nstore.url = 'cookie:'", "so it does not support cache"),
        ("routes.cache = true", "write cache = {}"),
        ("routes.cache.ignore_cookies = '_ga, _gid'", "expected a list of cookie names"),
        ("cache.refresh = { url = 'http://a/b', interval = '1s' }", "no route with a cache has this URL"),
        ("routes.cache = {}\ncache.refresh = { url = '/b', interval = '1s' }", "add the host"),
    ];
    for (config, expected_error) in cases {
        let (is_valid, report) = check_config(format!("upstreams.app.servers = 'app:80'\n{config}"));
        assert!(!is_valid && report.contains(expected_error), "{report}");
    }
}
