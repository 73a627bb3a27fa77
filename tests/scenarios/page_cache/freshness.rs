//! Cacheability, lifetimes, revalidation and stale responses.

use super::*;

#[test]
fn only_responses_cacheable_by_a_shared_cache_are_stored() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "lifetime = '1m'");
    let cache_control = |value| vec![("Cache-Control", value)];
    let cases = [
        (vec![], true),
        (cache_control("public"), true),
        (cache_control("S-MaxAge=60, max-age=0"), true),
        (vec![("Expires", "Fri, 01 Jan 2100 00:00:00 GMT")], true),
        (vec![("Status", "404")], true),
        (vec![MAX_AGE_60, ("Vary", "Cookie, Accept-Encoding")], true),
        (cache_control("Private, max-age=60"), false),
        (cache_control("private=\"Maker\", max-age=60"), false),
        (cache_control("private, é"), false),
        (vec![MAX_AGE_60, ("Cache-Control", "NO-STORE")], false),
        (cache_control("no-cache"), false),
        (cache_control("max-age=0"), false),
        (cache_control("max-age=soon"), false),
        (vec![("Pragma", "no-cache")], false),
        (vec![("Expires", "0")], false),
        (vec![MAX_AGE_60, ("Age", "61")], false),
        (vec![MAX_AGE_60, ("Age", "18446744073709551615")], false),
        (vec![MAX_AGE_60, ("Vary", "Accept, *")], false),
        (vec![MAX_AGE_60, ("Vary", "X-Forwarded-For")], false),
        (vec![("Cache-Control", "public, max-age=60"), ("Set-Cookie", "a=1")], false),
        (vec![MAX_AGE_60, ("X-Session-Push", "{\"viewed\":1}")], false),
        (vec![("Status", "302")], false),
        (vec![("Status", "405")], false),
        (
            vec![("Date", "Mon, 01 Jan 2018 00:00:00 GMT"), ("Expires", "Tue, 01 Jan 2019 00:00:00 GMT")],
            false,
        ),
        (cache_control("max-age=60, proxy-revalidate"), true),
        (vec![("Status", "500")], false),
        (vec![MAX_AGE_60, ("Status", "206")], false),
        (vec![("Content-Type", "text/event-stream")], false),
    ];
    for (index, (headers, is_stored)) in cases.iter().enumerate() {
        let target = format!("/{index}/");
        env.origin.set_response_headers(&target, headers);
        let numbers = [(); 2].map(|()| response_number(&env.send_request(get(&target))));
        assert_eq!(numbers, [1, if *is_stored { 1 } else { 2 }], "{headers:?}");
    }
}

#[test]
fn heuristic_freshness_is_not_used() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.origin.set_response_headers(
        "/",
        &[("Last-Modified", "Mon, 01 Jan 2001 00:00:00 GMT"), ("Cache-Control", "immutable")],
    );
    assert_eq!([(); 2].map(|()| response_number(&env.send_request(get("/")))), [1, 2]);
}

#[test]
fn conditional_requests_are_served_from_cache_and_stale_pages_are_revalidated() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "lifetime = '2s'");
    let (monday, tuesday) = ("Mon, 01 Jan 2024 00:00:00 GMT", "Tue, 02 Jan 2024 00:00:00 GMT");
    env.origin.set_response_headers("/", &[("ETag", "\"v1\""), ("Last-Modified", tuesday)]);
    // The proxy does not forward the first request's condition, because a 304 from the backend could not
    // be stored.
    env.send_request(get("/").header("If-None-Match", "\"v1\"")).assert_status(304);
    let conditions = [
        (get("/").header("If-None-Match", "\"v0\", W/\"v1\""), 304),
        (get("/").header("If-None-Match", "\"v0\"").header("If-Modified-Since", tuesday), 200),
        (get("/").header("If-Modified-Since", tuesday), 304),
        (get("/").header("If-Modified-Since", monday), 200),
    ];
    for (request, status) in conditions {
        assert_eq!(env.send_request(request).assert_status(status).body.is_empty(), status == 304);
    }
    let body = env.send_request(get("/")).body;
    let revalidated = wait_for("the revalidation", || {
        Some(env.send_request(get("/"))).filter(|page| page.header("news").is_some())
    });
    assert_eq!((revalidated.status(), &revalidated.body, response_number(&revalidated)), (200, &body, 1));
    assert_eq!((env.warm_cache(&get("/")).header("news"), env.origin.request_count("/")), (Some("yes"), 2));
}

#[test]
fn request_cache_directives_force_an_upstream_fetch() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.warm_cache(&get("/"));
    for (name, value) in
        [("Cache-Control", "max-age=0"), ("Cache-Control", "No-Cache"), ("Pragma", "no-cache")]
    {
        let reloaded = env.send_request(get("/").header(name, value));
        assert_eq!(cache_status(&reloaded), "fwd=request; fwd-status=200; stored");
    }
    assert_eq!(cache_status(&env.send_request(get("/").header("Cache-Control", "no-store"))), "fwd=bypass");
    assert_eq!(response_number(&env.warm_cache(&get("/").header("Cache-Control", "max-age=30"))), 1);
    wait_until("the reloaded page", || response_number(&env.send_request(get("/"))) == 4);
}

#[test]
fn stale_page_is_served_during_revalidation() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "lifetime = '1s', stale_while_revalidate = '1m'");
    env.origin.set_response_headers("/", &[]);
    env.send_request(get("/"));
    env.origin.set_paused(true);
    wait_until("a stale hit", || cache_status(&env.send_request(get("/"))).starts_with("hit; ttl=-"));
    wait_until("the revalidation", || env.origin.request_count("/") == 2);
    (0..10).for_each(|_| assert_eq!(response_number(&env.send_request(get("/"))), 1));
    assert_eq!(env.origin.request_count("/"), 2);
    env.origin.set_paused(false);
    wait_until("the new page", || response_number(&env.send_request(get("/"))) >= 2);
}

#[test]
fn stale_page_is_served_on_upstream_error_if_allowed() {
    let mut env = CacheEnvironment::start(StoreKind::Redis, "", "stale_if_error = '1m'");
    env.proxies[0].allow_error("");
    let cases = [
        ("max-age=1", true),
        ("s-maxage=1, stale-if-error=60", true),
        ("max-age=1, must-revalidate", false),
        ("max-age=1, stale-if-error=0", false),
    ];
    for (index, (cache_control, _)) in cases.iter().enumerate() {
        env.origin.set_response_headers(&format!("/{index}"), &[("Cache-Control", cache_control)]);
        env.send_request(get(&format!("/{index}")));
    }
    sleep_for(1100);
    env.origin.set_response_headers("/", &[("Status", "500")]);
    for error_status in [500, 502] {
        for (index, (cache_control, is_allowed)) in cases.iter().enumerate() {
            let response = wait_for("a response that is not a fresh hit", || {
                Some(env.send_request(get(&format!("/{index}"))))
                    .filter(|page| page.header("age") != Some("0"))
            });
            assert_eq!(response.status(), if *is_allowed { 200 } else { error_status }, "{cache_control}");
        }
        env.origin.backend.stop();
    }
}

#[test]
fn post_invalidates_the_page_at_every_proxy() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.warm_cache(&get("/teapot"));
    assert_eq!(cache_status(&env.send_request(post("/teapot").header("Status", 403))), "fwd=method");
    assert_eq!(response_number(&env.send_request(get("/teapot"))), 1);
    env.send_request(post("/teapot").header("Status", 303));
    assert_eq!(response_number(&env.send_request(get("/teapot"))), 4);
    wait_until("the invalidation at the other proxy", || {
        response_number(&get("/teapot").send_to(&env.proxies[1])) >= 4
    });
}

#[test]
fn error_response_to_one_client_does_not_evict_the_page() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.warm_cache(&get("/"));
    for status in [403, 404, 500] {
        env.send_request(get("/").header("Cache-Control", "no-cache").header("Status", status))
            .assert_status(status);
        assert_eq!(response_number(&env.warm_cache(&get("/"))), 1);
    }
    assert_eq!(
        cache_status(&env.send_request(get("/").header("X-HTTP-Method-Override", "POST"))),
        "fwd=bypass"
    );
}
