//! The admin API.

use serde_json::{Value, json};

use crate::support::*;

test_each_store!(
    sessions_are_created_read_patched_and_deleted,
    listings_are_paginated_most_recent_first,
    revoking_a_user_ends_all_their_sessions,
    session_limits_evict_the_oldest_session
);

fn create_session(env: &TestEnvironment, body: Value) -> Value {
    // Sessions are ordered by a millisecond timestamp.
    sleep_for(2);
    env.call_admin_api(post("/v1/sessions").json(body)).assert_status(201).json()
}

fn collect_ids(sessions: &[Value]) -> Vec<&str> {
    sessions.iter().map(|session| session["id"].as_str().unwrap()).collect()
}

fn list_session_page(env: &TestEnvironment, query: &str) -> (Vec<Value>, Value) {
    let page = env.call_admin_api(get(&format!("/v1/sessions?{query}"))).assert_status(200).json();
    (page["sessions"].as_array().unwrap().clone(), page["next"].clone())
}

fn sessions_are_created_read_patched_and_deleted(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut session =
        create_session(&env, json!({"user": "ада", "data": {"cart": [1]}, "idle_timeout": 100}));
    let token = session.as_object_mut().unwrap().remove("token").unwrap();
    let parse_time = |field| humantime::parse_rfc3339(session[field].as_str().unwrap()).unwrap();
    assert_eq!(parse_time("expires_at").duration_since(parse_time("created_at")).unwrap().as_secs(), 110);
    let path = format!("/v1/sessions/{}", session["id"].as_str().unwrap());
    let find_by_token = || env.call_admin_api(post("/v1/sessions/lookup").json(json!({"token": token})));
    assert_eq!((env.call_admin_api(get(&path)).json(), find_by_token().json()), (session.clone(), session));

    let mut browser =
        Browser { cookie: format!("sessiongate={}", token.as_str().unwrap()), ..env.new_browser() };
    assert_eq!(browser.send_ok(get("/account")).session_data(), json!({"cart": [1]}));
    let patched = env
        .call_admin_api(
            build_request("PATCH", &path).json(json!({"data": {"cart": null, "a": "é"}, "add": {"n": 2}})),
        )
        .assert_status(200);
    assert_eq!(
        (&patched.json()["data"], &browser.get_session().session_data()),
        (&json!({"a": "é", "n": 2}), &json!({"a": "é", "n": 2}))
    );
    env.call_admin_api(build_request("PATCH", &path).json(json!({"add": {"a": 1}}))).assert_status(400);

    env.call_admin_api(build_request("DELETE", &path)).assert_status(204);
    browser.send(get("/account")).assert_status(401);
    for request in [
        get(&path),
        build_request("DELETE", &path),
        build_request("PATCH", &path).body("{}"),
        get("/v1/sessions/x"),
    ] {
        env.call_admin_api(request).assert_status(404);
    }
    find_by_token().assert_status(404);
}

#[test]
fn errors_return_their_status_and_a_problem_document() {
    let mut env = TestEnvironment::start(StoreKind::Redis);
    let assert_problem = |response: HttpMessage, status: u16| {
        assert_eq!(response.header("content-type"), Some("application/problem+json"), "{}", response.text());
        assert_eq!(response.assert_status(status).json()["status"], status);
    };
    let bodies = [
        "{",
        "[]",
        r#"{"token":"mine"}"#,
        r#"{"user":""}"#,
        r#"{"data":1}"#,
        r#"{"idle_timeout":0}"#,
        r#"{"idle_timeout":"1h"}"#,
        r#"{"realm":"x"}"#,
    ];
    let nested_body = format!(r#"{{"data":{{"a":{}{}}}}}"#, "[".repeat(9000), "]".repeat(9000));
    let oversized_body = json!({"data": {"a": "x".repeat(5000)}}).to_string();
    bodies
        .into_iter()
        .chain([&*nested_body, &oversized_body])
        .for_each(|body| assert_problem(env.call_admin_api(post("/v1/sessions").body(body)), 400));
    for request in [
        get("/v1/sessions?limit=0"),
        get("/v1/sessions?cursor=x"),
        get("/v1/sessions?usr=a"),
        build_request("DELETE", "/v1/sessions"),
        build_request("DELETE", "/v1/sessions?user="),
        post("/v1/sessions/lookup"),
        get("/v1/events").header("Last-Event-ID", "x"),
    ] {
        assert_problem(env.call_admin_api(request), 400);
    }
    assert_problem(env.call_admin_api(get("/v1/nothing")), 404);
    assert_problem(env.call_admin_api(build_request("PUT", "/v1/sessions")), 405);
    assert_eq!(env.count_records(), 0);

    let document = get("/openapi.json").send_to(env.proxies[0].admin_address).json();
    for (path, operations) in document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let request = build_request(&method.to_uppercase(), &path.replace(['{', '}'], ""));
            [request.clone(), request.clone().bearer(""), request.bearer("guess")]
                .into_iter()
                .for_each(|request| assert_problem(request.send_to(env.proxies[0].admin_address), 401));
        }
    }
    env.redis_mut().stop();
    env.allow_error("the store is unavailable");
    for request in [
        get("/v1/sessions"),
        post("/v1/sessions"),
        build_request("DELETE", "/v1/sessions?user=a"),
        get("/v1/events"),
    ] {
        assert_problem(env.call_admin_api(request), 503);
    }
}

fn listings_are_paginated_most_recent_first(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let expired = create_session(&env, json!({"user": "u0", "idle_timeout": 1}));
    let mut created: Vec<_> =
        (0..105).map(|n| create_session(&env, json!({"user": format!("u{}", n % 2)}))).collect();
    created.reverse();
    env.new_browser().get_session();
    wait_until("a session to expire", || {
        env.call_admin_api(get(&format!("/v1/sessions/{}", expired["id"].as_str().unwrap()))).status() == 404
    });
    let (first_page, cursor) = list_session_page(&env, "user=&limit=100&cursor=");
    let (second_page, last_cursor) = list_session_page(&env, &format!("cursor={}", cursor.as_str().unwrap()));
    assert_eq!(
        (collect_ids(&first_page), collect_ids(&second_page), last_cursor),
        (collect_ids(&created[..100]), collect_ids(&created[100..]), Value::Null)
    );
    assert!(first_page[0].get("token").is_none() && list_session_page(&env, "").0.len() == 100);

    let (first_page, cursor) = list_session_page(&env, "user=u0&limit=50");
    let (second_page, last_cursor) =
        list_session_page(&env, &format!("user=u0&cursor={}", cursor.as_str().unwrap()));
    created.retain(|session| session["user"] == "u0");
    assert_eq!(
        (collect_ids(&[first_page, second_page].concat()), last_cursor),
        (collect_ids(&created), Value::Null)
    );
}

fn revoking_a_user_ends_all_their_sessions(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browsers = run_in_parallel(12, |index| {
        let mut browser = env.new_browser();
        browser.get_session();
        browser.send_ok(post("/").header("User-Agent", "Lynx").session_login(if index < 10 {
            "ada"
        } else {
            "ada2"
        }));
        browser
    });
    browsers[0].send_ok(post("/").session_control("logout"));
    let (sessions, _) = list_session_page(&env, "user=ada");
    assert_eq!(
        (sessions.len(), &sessions[0]["client_address"], &sessions[0]["user_agent"]),
        (9, &json!("127.0.0.1"), &json!("Lynx"))
    );
    assert_eq!(
        env.call_admin_api(build_request("DELETE", "/v1/sessions?user=ada")).json(),
        json!({"revoked": 9, "without_user": 1})
    );
    let statuses: Vec<_> =
        browsers.iter_mut().map(|browser| browser.send(get("/account")).status()).collect();
    assert_eq!(statuses, [&[401; 10][..], &[200; 2]].concat());
}

fn session_limits_evict_the_oldest_session(store_kind: StoreKind) {
    let env =
        TestEnvironment::start_with_settings(store_kind, "session = { max_per_user = 2, max_sessions = 4 }");
    let mut events = EventStream::subscribe(&env.proxies[0]);
    let mut browsers = [(); 3].map(|()| env.new_browser());
    let session_ids = browsers.each_mut().map(|browser| {
        (sleep_for(2), browser.send_ok(post("/").session_login("ada")).session_id().unwrap()).1
    });
    assert_eq!(browsers.each_mut().map(|browser| browser.send(get("/account")).status()), [401, 200, 200]);
    assert_eq!(events.wait_for_event("evicted")["id"], session_ids[0]);

    let guest = create_session(&env, json!({"data": {"cart": 1}}));
    for (user, evicted_id) in [("bob", None), ("cy", guest["id"].as_str()), ("di", Some(&session_ids[1]))] {
        create_session(&env, json!({"user": user}));
        evicted_id
            .into_iter()
            .for_each(|evicted_id| assert_eq!(events.wait_for_event("evicted")["id"], evicted_id));
    }
    assert_eq!(list_session_page(&env, "").0.len(), 4);
}

#[test]
fn drained_server_receives_no_requests() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let proxy = &env.proxies[0];
    proxy
        .call_admin_api(
            post("/v1/drain")
                .json(json!({"upstream": "app", "server": env.backends[0].address, "drain": true})),
        )
        .assert_status(204);
    (0..6).for_each(|_| assert_ne!(get("/").send_to(proxy).backend_name(), "a"));
    let status = proxy.call_admin_api(get("/v1/status")).json();
    assert_eq!(
        (&status["servers"][0]["draining"], &status["traffic"]["requests"]),
        (&json!(true), &json!(6))
    );
}
