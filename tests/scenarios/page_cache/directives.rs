//! Directives that forbid storing or are ambiguous, CDN directives, and content codings.

use super::*;

/// Each forbids storing, even beside `Cache-Control: max-age=60`.
const FORBIDDING_HEADERS: [(&str, &str); 27] = [
    ("CDN-Cache-Control", "no-store"),
    ("CDN-Cache-Control", "max-age=60, private"),
    ("CDN-Cache-Control", "no-cache"),
    ("CDN-Cache-Control", "max-age=60; private"),
    ("CDN_Cache_Control", "no-store"),
    ("Cloudflare-CDN-Cache-Control", "private"),
    ("Akamai-Cache-Control", "max-age=0"),
    ("X-LiteSpeed-Cache-Control", "no-cache"),
    ("Surrogate-Control", "no-store"),
    ("Surrogate-Control", "no-store;edge"),
    ("Surrogate-Control", "no-store-remote"),
    ("Surrogate-Control", "max-age=0"),
    ("Edge-Control", "bypass-cache"),
    ("Edge-Control", "cache-maxage=0s"),
    ("X-Accel-Expires", "0"),
    ("X-Accel-Expires", "@1"),
    ("X-Accel-Expires", "off"),
    ("Cache-Control", "max-age=60, private;"),
    ("Cache-Control", "public; no-store"),
    ("Cache-Control", "public private"),
    ("Cache-Control", "\"private\""),
    ("Cache-Control", "a=\"b, private"),
    ("Cache-Control", r#"a="\"", private"#),
    ("Cache-Control", "max-age=30"),
    ("Cache-Control", "s-maxage=+60"),
    ("Cache_Control", "private"),
    ("Set_Cookie", "a=1"),
];

#[test]
fn response_with_forbidding_or_ambiguous_directives_is_not_stored() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "lifetime = '1m'");
    let future = "Fri, 01 Jan 2100 00:00:00 GMT";
    let forbidding = FORBIDDING_HEADERS.map(|header| vec![MAX_AGE_60, header]);
    let ambiguous = [
        vec![("Expires", "Fri, 01 Jan 2100 00:00:00 +0000")],
        vec![("Expires", "Fri, 01  Jan  2100 00:00:00 GMT")],
        vec![("Expires", "1 Jan 2100 00:00 GMT")],
        vec![("Expires", future), ("Expires", "0")],
        vec![MAX_AGE_60, ("Pragma", "no-cache")],
        vec![MAX_AGE_60, ("Age", "61, 0")],
        vec![MAX_AGE_60, ("Age", "99999999999999999999999")],
        vec![MAX_AGE_60, ("Status", "400")],
        vec![MAX_AGE_60, ("Status", "500")],
        vec![("Status", "503")],
        vec![("Cache-Control", "no-store, must-understand")],
        vec![("Cache-Control", "max-age=60, no-store, must-understand"), ("Status", "299")],
        vec![("Cache-Control", "private"), ("CDN-Cache-Control", "max-age=60")],
        vec![("Cache-Control", "max-age=0"), ("Surrogate-Control", "max-age=60")],
    ];
    let is_stored = |(index, headers): &(usize, &Vec<_>)| {
        let target = format!("/{index}/");
        env.origin.set_response_headers(&target, headers);
        [(); 2].map(|()| response_number(&env.send_request(get(&target)))) != [1, 2]
    };
    let stored: Vec<_> = forbidding.iter().chain(&ambiguous).enumerate().filter(is_stored).collect();
    assert!(stored.is_empty(), "{stored:?}");
}

#[test]
fn well_formed_directives_set_a_lifetime() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    let cases = [
        vec![("CDN-Cache-Control", "max-age=60")],
        vec![("CDN-Cache-Control", "max-age=60"), ("Cache-Control", "max-age=0, must-revalidate")],
        vec![MAX_AGE_60, ("Surrogate-Control", "content=\"ESI/1.0\""), ("X-Accel-Expires", "30")],
        vec![MAX_AGE_60, ("Edge-Control", "!no-store, cache-maxage=1h")],
        vec![MAX_AGE_60, ("Cache-Control", "a=\"private, b\",, max-age=60")],
        vec![("Cache-Control", "max-age=99999999999999999999999")],
        vec![("Cache-Control", "max-age=60, no-store, must-understand")],
        vec![("Expires", "FRI, 01 JAN 2100 00:00:00 gmt")],
        vec![("Expires", "Fri Jan  1 00:00:00 2100")],
    ];
    for (index, headers) in cases.iter().enumerate() {
        let target = format!("/{index}/");
        env.origin.set_response_headers(&target, headers);
        assert_eq!([(); 2].map(|()| response_number(&env.send_request(get(&target)))), [1, 1], "{headers:?}");
    }
}

#[test]
fn shorter_cdn_lifetime_takes_precedence() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    let headers =
        [("CDN-Cache-Control", "max-age=1"), ("Surrogate-Control", "max-age=1"), ("X-Accel-Expires", "1")];
    run_in_parallel(headers.len(), |index| {
        let target = format!("/{index}");
        env.origin.set_response_headers(&target, &[("Cache-Control", "max-age=3600"), headers[index]]);
        assert!(cache_status(&env.send_request(get(&target))).ends_with("stored"));
        wait_until("the page to expire", || response_number(&env.send_request(get(&target))) > 1);
    });
}

#[test]
fn gateway_error_is_stored_briefly_and_does_not_replace_a_page() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.origin.set_response_headers("/", &[("Cache-Control", "max-age=3600"), ("Vary", "Accept-Language")]);
    env.warm_cache(&get("/teapot"));
    env.origin.set_response_headers(
        "/",
        &[("Cache-Control", "max-age=3600, stale-while-revalidate=3600"), ("Status", "503")],
    );
    for (name, value) in [("Cache-Control", "no-cache"), ("Accept-Language", "de")] {
        assert_eq!(
            cache_status(&env.send_request(get("/teapot").header(name, value)).assert_status(503)),
            "fwd=miss"
        );
    }
    assert_eq!(response_number(&env.warm_cache(&get("/teapot")).assert_status(200)), 1);

    env.warm_cache(&get("/mug")).assert_status(503);
    env.origin.set_response_headers("/", &[MAX_AGE_60]);
    wait_until("the error to expire", || {
        let response = env.send_request(get("/mug"));
        assert!(!cache_status(&response).contains("ttl=-"), "a stale error was served");
        response.status() == 200
    });
}

#[test]
fn equivalent_accept_language_values_share_a_variant() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.origin.set_response_headers("/", &[MAX_AGE_60, ("Vary", "Accept-Language")]);
    let request_language = |value| get("/").header("Accept-Language", value);
    let page = env.warm_cache(&request_language("ZH-hant-tw , de ;Q=0.5"));
    assert_eq!(page.get_echoed_request().header("accept-language"), Some("zh-Hant-TW,de;q=0.5"));
    assert_eq!(response_number(&env.send_request(request_language("zh-Hant-TW, de;q=0.5"))), 1);
    assert_eq!(response_number(&env.send_request(request_language("de;q=0.5,zh-Hant-TW"))), 2);
}

#[test]
fn encoded_page_is_served_only_for_the_same_accept_encoding() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    for coding in ["gzip", "br", "zstd"] {
        let target = format!("/{coding}");
        env.origin.set_response_headers(&target, &[MAX_AGE_60, ("Content-Encoding", coding)]);
        env.warm_cache(&get(&target).header("Accept-Encoding", coding));
        for accepted in [None, Some("identity".into()), Some(format!("{coding};q=0, *"))] {
            let request =
                accepted.iter().fold(get(&target), |request, value| request.header("Accept-Encoding", value));
            assert_eq!(
                env.send_request(request).get_echoed_request().header("accept-encoding"),
                accepted.as_deref()
            );
        }
    }
}

#[test]
fn scheduled_page_that_forbids_storing_or_is_encoded_is_not_stored() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    let headers = [&FORBIDDING_HEADERS[..], &[("Content-Encoding", "gzip")]].concat();
    for (index, header) in headers.iter().enumerate() {
        env.origin.set_response_headers(&format!("/{index}/"), &[MAX_AGE_60, *header]);
        env.schedule_refresh(&format!("/{index}/"));
    }
    let sum_metric = |series| env.proxies.iter().map(|proxy| proxy.get_metric(series)).sum::<f64>();
    wait_until("the refreshes", || sum_metric("page_refreshes_total") >= headers.len() as f64);
    assert_eq!(sum_metric("page_refreshes_total{result=\"stored"), 0.0);
}

#[test]
fn not_modified_response_that_forbids_storing_is_not_cached() {
    let backend = Backend::start_with_handler(|mut connection| {
        loop {
            let is_conditional = connection.read_message()?.header("if-none-match").is_some();
            connection.try_send(if is_conditional {
                "HTTP/1.1 304 Not Modified\r\nCache-Control: max-age=60\r\nCDN-Cache-Control: private\r\n\r\n"
            } else {
                "HTTP/1.1 200 OK\r\nCache-Control: max-age=1\r\nETag: \"1\"\r\nContent-Length: 0\r\n\r\n"
            })?;
        }
    });
    let proxy = ProxyProcess::start_with_backends(&[&backend], "[[routes]]\ncache = {}");
    get("/").send_to(&proxy);
    let revalidated = wait_for("the revalidation", || {
        Some(get("/").send_to(&proxy))
            .filter(|page| !is_hit(page) && !cache_status(page).contains("fwd-status=200"))
    });
    assert_eq!(cache_status(&revalidated), "fwd=miss");
}

#[test]
fn record_without_a_version_is_a_miss() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    let redis = env.redis();
    env.send_request(get("/"));
    let key = wait_for("the stored page", || redis.list_keys("*pages:p:*").pop());
    // The first release wrote the same record without `version`, under less strict caching rules.
    for (variant, record) in redis.run_command::<HashMap<String, String>>(&["HGETALL", &key]) {
        redis.run_command::<()>(&["HSET", &key, &variant, &record.replace(",\"version\":2", "")]);
    }
    assert_eq!(response_number(&get("/").send_to(&env.proxies[1])), 2);
}
