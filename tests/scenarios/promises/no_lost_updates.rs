use serde_json::json;

use crate::support::*;

test_each_store!(parallel_writes_are_all_applied, write_from_a_stale_request_keeps_newer_attributes);

fn parallel_writes_are_all_applied(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = env.new_browser();
    browser.get_session();
    run_in_parallel(20, |tab| {
        let mut browser = browser.clone();
        for _ in 0..10 {
            browser.send_ok(
                post("/")
                    .session_add(json!({"total": 1}))
                    .session_set(json!({format!("tab{tab}"): tab}))
                    .session_push(json!({"tabs": tab})),
            );
        }
    });
    let data = browser.get_session().session_data();
    assert_eq!(data["total"], 200);
    assert_eq!(data["tabs"].as_array().unwrap().len(), 20);
    (0..20).for_each(|tab| assert_eq!(data[format!("tab{tab}")], tab));
}

fn write_from_a_stale_request_keeps_newer_attributes(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_set(json!({"theme": "light", "coupon": "x"})));
    let slow = browser.send_and_hold(post("/").session_set(json!({"lang": "de"})));
    browser.send_ok(post("/").session_set(json!({"theme": "dark", "coupon": null})));
    slow.release().assert_status(200);
    assert_eq!(browser.get_session().session_data(), json!({"theme": "dark", "lang": "de"}));
}
