use serde_json::json;

use crate::support::*;

test_each_store!(flood_of_new_sessions_evicts_only_provisional_sessions);

fn flood_of_new_sessions_evicts_only_provisional_sessions(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, "session.max_provisional = 64");
    let (mut user, mut guest, mut bot) = (env.new_browser(), env.new_browser(), env.new_browser());
    user.send_ok(get("/").session_login("ada"));
    guest.send_ok(get("/").session_set(json!({"cart": 1})));
    guest.get_session();
    bot.send_ok(get("/").session_set(json!({"cart": 1})));

    run_in_parallel(8, |_| (0..120).for_each(|_| drop(env.new_browser().get_session())));
    assert!(env.count_records() <= 64 + 2, "{}", env.count_records());
    assert_eq!(user.get_session().session_user().unwrap(), "ada");
    assert_eq!(guest.get_session().session_data(), json!({"cart": 1}));
    assert_eq!(bot.get_session().session_data(), json!({}));
}
