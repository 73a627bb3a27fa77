//! The header protocol and the session modes.

use serde_json::json;

use crate::support::*;

test_each_store!(writes_apply_in_order, rejected_write_changes_nothing, control_directives_apply);

fn writes_apply_in_order(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = env.new_browser();
    let id = browser
        .send_ok(
            get("/")
                .session_push(json!({"list": 2}))
                .session_add(json!({"a.n": -3}))
                .session_set(json!({"a.n": 10, "list": [1, 2], "gone": 1})),
        )
        .session_id();
    browser.send_ok(
        get("/")
            .response_header(
                "X-Session-Set",
                r#"{"gone": null}, {"big": 12345678901234567890.10, "none": []}"#,
            )
            .session_add(json!({"m": 1}))
            .session_add(json!({"m": 1})),
    );
    let response = browser.get_session();
    assert_eq!(response.session_id(), id);
    assert_eq!(response.session_data()["a.n"], 7);
    assert_eq!(
        (
            &response.session_data()["list"],
            &response.session_data()["m"],
            response.session_data().get("gone")
        ),
        (&json!([2, 1]), &json!(2), None)
    );
    let text = response.get_echoed_request().header("x-session-data").unwrap().to_owned();
    assert!(text.contains(r#""big":12345678901234567890.10"#) && text.contains(r#""none":[]"#), "{text}");

    (0..30).for_each(|n| drop(browser.send_ok(get("/").session_push(json!({"list": n})))));
    assert_eq!(browser.get_session().session_data()["list"], json!((5..30).rev().collect::<Vec<_>>()));
    (0..9).for_each(|n| {
        drop(browser.send_ok(get("/").session_push(json!({"list": n.to_string().repeat(1000)}))))
    });
    assert_eq!(
        browser.get_session().session_data()["list"],
        json!(["8", "7", "6", "5"].map(|digit| digit.repeat(1000)))
    );
}

fn rejected_write_changes_nothing(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    env.allow_error("refused a session change");
    let mut browser = env.new_browser();
    browser.send_ok(get("/").session_login("ada").session_set(json!({"text": "a"})));
    let cases = [
        ("X-Session-Set", "[1]".into(), "X-Session-Set: malformed"),
        ("X-Session-Set", format!("{{\"a\":{}{}}}", "[".repeat(40), "]".repeat(40)), "nests deeper than 32"),
        (
            "X-Session-Set",
            json!({"big": "x".repeat(4096)}).to_string(),
            "X-Session-Set for \"big\": the session would grow",
        ),
        ("X-Session-Add", r#"{"text":1}"#.into(), "X-Session-Add for \"text\": wrong type"),
        ("X-Session-Add", r#"{"n":1.5}"#.into(), "X-Session-Add: wrong type"),
        ("X-Session-Push", r#"{"text":1}"#.into(), "X-Session-Push for \"text\": wrong type"),
        ("X-Session-Control", "explode".into(), "X-Session-Control: malformed"),
        ("X-Session-Login", String::new(), "X-Session-Login: malformed"),
    ];
    for (header, value, expected_error) in cases {
        let response = browser.send(
            post("/")
                .session_set(json!({"beside": 1}))
                .session_control("rotate")
                .response_header(header, value),
        );
        assert_eq!(response.assert_status(502).set_cookie_header(), None);
        env.expect_error(expected_error);
        assert_eq!(browser.get_session().session_data(), json!({"text": "a"}));
    }
    browser.send(post("/").session_control("logout").session_push(json!({"text": 1}))).assert_status(502);
    assert_eq!(
        (browser.get_session().session_user(), browser.get_session().session_data()),
        (None, json!({"text": "a"}))
    );
    browser
        .send(post("/").session_control("destroy").response_header("X-Session-Set", "oops"))
        .assert_status(502);
    assert_eq!((browser.cookie.as_str(), env.count_records()), ("", 0));
}

fn control_directives_apply(store_kind: StoreKind) {
    let env = TestEnvironment::start(store_kind);
    let mut browser = env.new_browser();
    let id = browser.send_ok(get("/").session_login("ada").session_set(json!({"cart": 1}))).session_id();
    for (control, user) in [("rotate", Some("ada")), ("Logout", None)] {
        let old_cookie = browser.cookie.clone();
        browser.send_ok(get("/").session_control(control));
        assert_ne!(browser.cookie, old_cookie);
        let response = browser.get_session();
        assert_eq!(
            (response.session_id(), response.session_user().as_deref(), response.session_data()),
            (id.clone(), user, json!({"cart": 1}))
        );
    }
    let mut get_max_age = |control| {
        browser
            .send_ok(get("/").session_control(control))
            .set_cookie_header()
            .unwrap()
            .split("Max-Age=")
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    assert_eq!(get_max_age("remember=172800"), 172_800 + 60);
    assert!((30 * 86_400 - 60..=30 * 86_400).contains(&get_max_age("rotate, remember=99999999999")));

    browser.send_ok(get("/").session_control("destroy").session_set(json!({"flash": "bye"})));
    let response = browser.get_session();
    assert_ne!(response.session_id(), id);
    assert_eq!(response.session_data(), json!({"flash": "bye"}));

    browser.send_ok(get("/").session_login("ada").session_control("idle=1"));
    wait_until("the idle timeout", || {
        browser.send(get("/account").session_control("no-touch")).status() == 401
    });
}

#[test]
fn each_session_mode_handles_a_request_without_a_session() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let has_id_and_cookie = |request: RequestBuilder| {
        let response = request.send_to(&env).assert_status(200);
        (response.session_id().is_some(), response.session_cookie().is_some())
    };
    assert_eq!(has_id_and_cookie(get("/")), (true, true));
    assert_eq!(has_id_and_cookie(get("/").header("Sec-Fetch-Mode", "navigate")), (true, true));
    assert_eq!(has_id_and_cookie(get("/").header("Sec-Fetch-Mode", "no-cors")), (false, false));
    assert_eq!(
        has_id_and_cookie(get("/").header("Sec-Fetch-Mode", "cors").session_set(json!({"a": 1}))),
        (false, true)
    );
    assert_eq!(has_id_and_cookie(get("/lazy")), (false, false));
    assert_eq!(has_id_and_cookie(get("/lazy").session_control("start")), (false, true));
    assert_eq!(has_id_and_cookie(get("/lazy").session_add(json!({"a": 1}))), (false, true));
    assert_eq!(env.count_records(), 5);

    let mut guest = env.new_browser();
    guest.get_session();
    guest.send(get("/account")).assert_status(401);
    assert_eq!(get("/account").send_to(&env).assert_status(401).set_cookie_header(), None);

    let count_store_operations = || {
        env.proxies.iter().map(|proxy| proxy.get_metric("redis_reads_total") as u64).sum::<u64>()
            + env.redis().get_write_count()
    };
    let initial_count = count_store_operations();
    let off_response =
        guest.send_ok(get("/static").session_login("ada").response_header("X-Session-Set", "not even JSON"));
    assert_eq!(
        (
            off_response.session_id(),
            off_response.set_cookie_header(),
            off_response.header("x-session-login"),
            off_response.get_echoed_request().header("cookie")
        ),
        (None, None, None, None)
    );
    assert_eq!(count_store_operations(), initial_count);
}

#[test]
fn realms_are_isolated() {
    let settings = "realms.staff = { cookie = { name = 'sessiongate_staff', same_site = 'Strict' } }\n\
                    [[routes]]\npath = '/staff'\nrealm = 'staff'\n[[routes]]\npath = '/blog'\nrealm = 'blog'";
    let env = TestEnvironment::start_with_settings(StoreKind::Redis, settings);
    let default_cookie = get("/").session_login("ada").send_to(&env).session_cookie().unwrap();
    let staff_login = get("/staff").session_login("root").send_to(&env);
    assert!(staff_login.set_cookie_header().unwrap().contains("SameSite=Strict"));
    assert!(get("/blog").send_to(&env).session_cookie().unwrap().starts_with("sessiongate-blog="));

    let both_cookies = format!("{default_cookie}; a=1; {}", staff_login.session_cookie().unwrap());
    assert_eq!(get("/").cookie(&both_cookies).send_to(&env).session_user().unwrap(), "ada");
    let response = get("/staff").cookie(&both_cookies).send_to(&env);
    assert_eq!(
        (response.session_user().unwrap().as_str(), response.get_echoed_request().header("cookie")),
        ("root", Some("a=1"))
    );
    assert_eq!(
        get("/staff")
            .cookie(&default_cookie.replace("sessiongate", "sessiongate_staff"))
            .send_to(&env)
            .session_user(),
        None
    );
}
