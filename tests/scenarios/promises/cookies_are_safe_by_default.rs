use serde_json::json;

use crate::support::*;

#[test]
fn cookie_has_safe_attributes() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let get_attributes = |request: RequestBuilder| {
        request.send_to(&env).set_cookie_header().unwrap().split_once("; ").unwrap().1.to_owned()
    };
    assert_eq!(get_attributes(get("/")), "HttpOnly; SameSite=Lax; Path=/");
    for (name, value) in [
        ("X-Forwarded-Proto", "https"),
        ("X-Forwarded-Proto", "HTTPS, http"),
        ("Forwarded", "for=x;proto=https"),
        ("Sec-Fetch-Site", "none"),
    ] {
        assert_eq!(get_attributes(get("/").header(name, value)), "HttpOnly; SameSite=Lax; Secure; Path=/");
    }
    for host in ["localhost:8080", "shop.localhost", "127.0.0.2", "[::1]:80"] {
        let request = get("/").header("Host", host).header("Sec-Fetch-Site", "none");
        assert_eq!(get_attributes(request), "HttpOnly; SameSite=Lax; Path=/", "{host}");
    }
}

#[test]
fn cross_site_post_without_a_cookie_does_not_replace_it() {
    let env = TestEnvironment::start(StoreKind::Redis);
    for cross_site in [
        post("/").header("Sec-Fetch-Site", "cross-site"),
        post("/").header("Origin", "https://pay.example"),
        post("/").header("Origin", "null"),
    ] {
        let record_count = env.count_records();
        let response = cross_site.clone().session_set(json!({"paid": true})).send_to(&env).assert_status(200);
        assert_eq!((response.set_cookie_header(), response.session_data()), (None, json!({})));
        assert_eq!(cross_site.clone().session_control("destroy").send_to(&env).set_cookie_header(), None);
        assert_eq!(env.count_records(), record_count);
        for explicit_request in [
            cross_site.clone().session_login("ada"),
            cross_site.clone().session_control("rotate"),
            cross_site.session_control("start"),
        ] {
            assert!(explicit_request.send_to(&env).session_cookie().is_some());
        }
    }
    for safe_request in [
        post("/"),
        post("/").header("Sec-Fetch-Site", "same-site"),
        post("/").header("Origin", "http://app.test"),
        get("/").header("Sec-Fetch-Site", "cross-site"),
    ] {
        assert!(safe_request.send_to(&env).session_cookie().is_some());
    }
}

#[test]
fn backend_cannot_set_the_session_cookie() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let response = get("/static")
        .response_header("Set-Cookie", "sessiongate=planted")
        .response_header("Set-Cookie", "theme=dark")
        .send_to(&env);
    assert_eq!(response.header_values("set-cookie"), ["theme=dark"]);
}
