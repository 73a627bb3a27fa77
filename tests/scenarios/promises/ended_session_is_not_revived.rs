use serde_json::json;

use crate::support::*;

test_each_store!(
    writes_in_flight_are_rejected_after_destroy,
    write_in_flight_is_rejected_after_expiry,
    forged_tokens_are_not_adopted
);

fn writes_in_flight_are_rejected_after_destroy(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_login("ada"));
    let write = post("/");
    let late_writes = [
        write.clone().session_set(json!({"a": 1})),
        write.clone().session_add(json!({"a": 1})),
        write.clone().session_push(json!({"a": 1})),
        write.clone().session_login("ada"),
        write.clone().session_login("bob"),
        write.clone().session_control("rotate"),
        write.session_control("remember=60"),
    ];
    let late_writes = late_writes.map(|request| browser.send_and_hold(request));
    let (read, second_destroy) =
        (browser.send_and_hold(get("/")), browser.send_and_hold(get("/").session_control("destroy")));
    browser.send_ok(get("/").session_control("destroy"));
    for held_request in late_writes {
        assert_eq!(held_request.release().assert_status(409).set_cookie_header(), None);
    }
    assert_eq!(read.release().assert_status(200).set_cookie_header(), None);
    assert_eq!(second_destroy.release().assert_status(200).set_cookie_header(), None);
    assert_eq!(env.count_records(), 0);
}

fn write_in_flight_is_rejected_after_expiry(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(
        store_kind,
        "session = { max_lifetime = '2s', keep_expired = '1ms' }",
    );
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_login("ada"));
    let late_write = browser.send_and_hold(post("/").session_set(json!({"a": 1})));
    wait_until("the session record to expire", || env.count_records() == 0);
    assert_eq!(late_write.release().assert_status(409).set_cookie_header(), None);
    assert_eq!(env.count_records(), 0);
}

fn forged_tokens_are_not_adopted(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut victim = env.new_browser();
    let id = victim.send_ok(get("/").session_login("ada")).session_id().unwrap();
    let guesses = [
        ("unknown", format!("{}.{}", "0".repeat(34), "1".repeat(32))),
        ("wrong_secret", format!("{id}.{}", "1".repeat(32))),
        ("malformed", id.clone()),
    ];
    for (reason, guess) in guesses {
        let response =
            get("/").cookie(&format!("sessiongate={guess}")).session_set(json!({"a": 1})).send_to(&env);
        assert_eq!((response.session_user(), response.session_data()), (None, json!({})));
        assert!(!response.session_cookie().unwrap().contains(&guess[..34]));
        assert_eq!(env.get_miss_count(reason), 1.0);
    }
    assert_eq!(victim.get_session().session_data(), json!({}));
}
