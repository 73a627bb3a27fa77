use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;

test_each_store!(
    activity_extends_the_session_once_per_touch_interval,
    no_touch_requests_do_not_extend_the_session,
    session_does_not_expire_during_a_slow_request,
    activity_does_not_extend_max_lifetime,
);

/// The `expires` and `seen` (last touch) timestamps of the only stored session, in milliseconds.
fn read_timestamps(env: &TestEnvironment) -> (u64, u64) {
    let Some(redis) = &env.redis else {
        let row = |row: &rusqlite::Row| Ok((row.get(0)?, row.get(1)?));
        return env.open_database().query_one("SELECT expires, seen FROM sessions", [], row).unwrap();
    };
    let record = StoredRecord::read(redis, redis.list_keys("*:s:*")[0].rsplit(':').next().unwrap());
    (record.expires_at, record.touched_at)
}

#[test]
fn reads_within_the_touch_interval_do_not_write() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_login("ada").session_set(json!({"a": 1})));
    // Each proxy writes at most once, to take its lease.
    let (initial_count, timestamps) = (env.redis().get_write_count(), read_timestamps(&env));
    env.proxies.iter().for_each(|proxy| proxy.wait_until_cached(&browser.cookie));
    let write_count = env.redis().get_write_count();
    assert!(write_count <= initial_count + 2);
    (0..200).for_each(|_| assert_eq!(browser.get_session().set_cookie_header(), None));
    assert_eq!(env.redis().get_write_count(), write_count);
    let (expires, touched_at) = read_timestamps(&env);
    assert_eq!((expires - touched_at, (expires, touched_at)), (31 * 60_000, timestamps));
}

fn activity_extends_the_session_once_per_touch_interval(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, "session.idle_timeout = '3s'");
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_login("ada"));
    let (start, mut touches) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_secs(4) {
        assert_eq!(browser.get_session().session_user().unwrap(), "ada");
        let (expires, touched_at) = read_timestamps(&env);
        assert_eq!(expires - touched_at, 3_300);
        touches.push(touched_at);
        sleep_for(20);
    }
    touches.dedup();
    assert!(touches.len() > 1 && touches.windows(2).all(|pair| pair[1] - pair[0] >= 300), "{touches:?}");
    sleep_for(3_600);
    assert_eq!(browser.get_session().session_user(), None);
    assert_eq!(env.get_miss_count("idle_timeout"), 1.0);
}

fn no_touch_requests_do_not_extend_the_session(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, "session.idle_timeout = '2s'");
    let mut browser = env.new_browser();
    let start = Instant::now();
    browser.send_ok(get("/").session_login("ada"));
    let before = read_timestamps(&env);
    wait_until("the session to end", || {
        browser.send(get("/account").session_control("no-touch")).status() == 401
    });
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(read_timestamps(&env), before);
}

fn session_does_not_expire_during_a_slow_request(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, "session.idle_timeout = '4s'");
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_login("ada"));
    sleep_for(2_500);
    let slow = browser.send_and_hold(post("/").session_set(json!({"order": 1})));
    sleep_for(2_100);
    slow.release().assert_status(200);
    assert_eq!(browser.get_session().session_data(), json!({"order": 1}));
}

fn activity_does_not_extend_max_lifetime(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(
        store_kind,
        "session = { idle_timeout = '2s', max_lifetime = '3s' }",
    );
    let mut browser = env.new_browser();
    browser.get_session();
    sleep_for(500);
    let start = Instant::now();
    browser.send_ok(get("/").session_login("ada"));
    let (_, logged_in_at) = read_timestamps(&env);
    wait_until("the session to end", || browser.send(get("/account")).status() == 401);
    assert!(start.elapsed() >= Duration::from_millis(2_999));
    assert_eq!(read_timestamps(&env).0, logged_in_at + 3_000);
    assert_eq!(env.get_miss_count("max_lifetime"), 1.0);
}
