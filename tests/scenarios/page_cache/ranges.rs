//! Byte ranges from a stored page.

use super::*;

#[test]
fn single_range_is_served_from_the_stored_page() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.origin.set_response_headers("/", &[MAX_AGE_60, ("ETag", "\"v1\"")]);
    let miss = env.send_request(get("/").header("Range", "bytes=0-1"));
    assert_eq!(
        (cache_status(&miss), miss.get_echoed_request().header("range")),
        ("fwd=miss", Some("bytes=0-1"))
    );
    let body = env.warm_cache(&get("/")).body;
    let (size, request_range) = (body.len(), |range: &str| get("/").header("Range", range));
    let satisfiable = [
        ("bytes=0-1", 0..2),
        ("Bytes=3-", 3..size),
        ("bytes=-4", size - 4..size),
        ("bytes=-99999", 0..size),
        ("bytes=5-18446744073709551615", 5..size),
    ];
    for (range, expected) in satisfiable {
        let part = env.send_request(request_range(range).header("If-Range", "\"v1\"")).assert_status(206);
        let content_range = format!("bytes {}-{}/{size}", expected.start, expected.end - 1);
        assert_eq!((part.header("content-range"), &part.body[..]), (Some(&*content_range), &body[expected]));
    }
    for range in ["bytes=99999-", "bytes=99998-99999", "bytes=-0"] {
        let error = env.send_request(request_range(range)).assert_status(416);
        assert_eq!(error.header("content-range"), Some(&*format!("bytes */{size}")));
        assert_eq!(error.header("cache-control"), None);
    }
    let ignored = ["bytes=0-1,3-4", "bytes=2-1", "bytes=-", "bytes=+1-2", "lines=0-1"].map(request_range);
    let outdated = ["\"v0\"", "W/\"v1\""].map(|tag| request_range("bytes=0-1").header("If-Range", tag));
    for request in ignored.into_iter().chain(outdated) {
        assert_eq!(env.send_request(request).assert_status(200).body, body);
    }
    env.send_request(request_range("bytes=0-1").header("If-None-Match", "\"v1\"")).assert_status(304);
    assert_eq!(env.origin.request_count("/"), 2);
}

#[test]
fn range_is_served_from_a_page_that_another_proxy_stored() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.send_request(get("/"));
    wait_until("the stored page", || !env.redis().list_keys("*pages:p:*").is_empty());
    assert_eq!(
        get("/").header("Range", "bytes=0-2").send_to(&env.proxies[1]).assert_status(206).text(),
        "GET"
    );
}

#[test]
fn range_is_served_while_its_page_is_being_written_to_the_store() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    let first = get("/").send_and_hold(&env.proxies[0]);
    let redis = env.redis();
    redis.run_command::<()>(&["CLIENT", "PAUSE", "30000", "WRITE"]);
    first.release().assert_status(200);
    assert_eq!(env.send_request(get("/").header("Range", "bytes=0-2")).assert_status(206).text(), "GET");
    redis.run_command::<()>(&["CLIENT", "UNPAUSE"]);
}
