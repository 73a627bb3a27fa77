//! Cache hits, request coalescing, admission and size limits.

use super::*;

test_each_store!(
    page_is_fetched_once_for_all_proxies,
    parallel_misses_are_coalesced,
    crawler_does_not_evict_popular_pages,
    store_keeps_the_most_viewed_pages_within_its_size_limit,
    variants_are_cached_separately,
);

fn page_is_fetched_once_for_all_proxies(store_kind: StoreKind) {
    let env = CacheEnvironment::start(store_kind, "", "");
    env.origin.set_response_headers(
        "/teapot",
        &[MAX_AGE_60, ("Link", "</a>"), ("Link", "</b>"), ("Maker", "Müller")],
    );
    let first = env.send_request(get("/teapot"));
    assert_eq!(
        (cache_status(&first), first.session_cookie()),
        ("fwd=uri-miss; fwd-status=200; stored", None)
    );
    let hit = env.warm_cache(&get("/teapot"));
    assert_eq!(
        (&hit.body, hit.header_values("link"), hit.header("maker")),
        (&first.body, first.header_values("link"), first.header("maker"))
    );
    assert!(hit.header("age").is_some());
    let mut connection = RawConnection::connect(env.proxies[1].address);
    let head = connection.send(build_request("HEAD", "/teapot").to_bytes()).read_head().unwrap();
    assert_eq!((is_hit(&head), head.header("content-length")), (true, first.header("content-length")));
    assert!(is_hit(&connection.send_request(get("/teapot").to_bytes())));
    assert_eq!(env.origin.request_count("/teapot"), 1);

    for other in [
        get("/teapot?colour=red"),
        get("/teapot").header("Host", "app.test:81"),
        get("/teapot").header("If-Match", "*"),
    ] {
        assert!(!is_hit(&env.send_request(other)));
    }
    assert_eq!(env.send_request(get("/own")).header("cache-status"), None);
    assert!(env.proxies[1].get_metric("page_cache_total{result=\"hit") >= 3.0);
}

fn parallel_misses_are_coalesced(store_kind: StoreKind) {
    let env = CacheEnvironment::start(store_kind, "", "");
    env.origin.set_response_headers("/mine", &[("Cache-Control", "private")]);
    for (target, expected_fetch_count) in [("/teapot", 1), ("/mine", 12)] {
        env.origin.set_paused(true);
        let mut connections: Vec<_> =
            (0..12).map(|index| RawConnection::connect(env.proxies[index % 2].address)).collect();
        connections.iter_mut().for_each(|connection| _ = connection.send(get(target).to_bytes()));
        wait_until("the first request", || env.origin.request_count(target) > 0);
        // The client whose request started the fetch may disconnect.
        if expected_fetch_count == 1 {
            connections.drain(..2);
        }
        sleep_for(200);
        assert_eq!(env.origin.request_count(target), 1);
        env.origin.set_paused(false);
        let numbers = connections
            .iter_mut()
            .map(|connection| response_number(&connection.read_message().unwrap().assert_status(200)));
        assert_eq!(numbers.collect::<std::collections::HashSet<_>>().len(), expected_fetch_count);
    }
}

fn wait_for_views(env: &CacheEnvironment, page: &str, min_views: f64) {
    wait_until("the view count", || {
        let ranking = env.proxies[1].call_admin_api(get("/v1/pages?limit=10000")).json();
        let has_min_views =
            |entry: &serde_json::Value| entry["page"] == page && entry["views"].as_f64() >= Some(min_views);
        ranking["pages"].as_array().unwrap().iter().any(has_min_views)
    });
}

fn crawler_does_not_evict_popular_pages(store_kind: StoreKind) {
    let env = CacheEnvironment::start(store_kind, "cache.top = 2", "");
    for page in ["/a", "/b"] {
        (0..5).for_each(|_| drop(env.warm_cache(&get(page))));
        wait_for_views(&env, &format!("app.test{page}"), 9.0);
    }
    let mut connection = RawConnection::connect(env.proxies[0].address);
    for page in (0..1300).chain(0..20) {
        assert_eq!(
            cache_status(&connection.send_request(get(&format!("/crawled/{page}")).to_bytes())),
            "fwd=uri-miss; fwd-status=200"
        );
    }
    // A page that becomes popular is admitted.
    env.warm_cache(&get("/c"));
    let ranked_count =
        env.proxies[0].call_admin_api(get("/v1/pages?limit=10000")).json()["pages"].as_array().unwrap().len();
    assert!((3..=1000).contains(&ranked_count), "{ranked_count}");
    assert_eq!(["/a", "/b"].map(|page| response_number(&env.warm_cache(&get(page)))), [1, 1]);
}

fn store_keeps_the_most_viewed_pages_within_its_size_limit(store_kind: StoreKind) {
    let env = CacheEnvironment::start(store_kind, "cache.store_size = '1 MiB'", "");
    let build_large_request = |target: &str| get(target).header("Padding", "x".repeat(50_000));
    (0..10).for_each(|_| drop(env.warm_cache(&build_large_request("/hot"))));
    wait_for_views(&env, "app.test/hot", 19.0);
    (0..60).for_each(|page| drop(env.send_request(build_large_request(&format!("/cold/{page}")))));
    let purge_prefix = |prefix| {
        env.proxies[0].call_admin_api(build_request("DELETE", &format!("/v1/pages?prefix={prefix}"))).json()
            ["purged"]
            .as_u64()
    };
    assert_eq!(purge_prefix("/hot"), Some(1));
    assert!((10..=20).contains(&purge_prefix("/cold").unwrap()));
}

fn variants_are_cached_separately(store_kind: StoreKind) {
    let env = CacheEnvironment::start(store_kind, "trusted_proxies = '127.0.0.1'", "");
    env.origin.set_response_headers("/", &[MAX_AGE_60, ("Vary", "Accept-Language")]);
    let headers = [
        ("Accept-Language", "de"),
        ("Accept-Language", "fr"),
        ("X-Forwarded-Proto", "https"),
        ("X-Forwarded-Host", "evil.test"),
        ("Forwarded", "for=192.0.2.1;host=evil.test"),
    ];
    let request_variant = |index: usize| {
        get("/page").header(headers[index % 5].0, headers[index % 5].1).send_to(&env.proxies[index % 2])
    };
    for _ in 0..2 {
        for (index, response) in run_in_parallel(10, request_variant).into_iter().enumerate() {
            assert_eq!(
                response.get_echoed_request().header(headers[index % 5].0),
                Some(headers[index % 5].1)
            );
        }
    }
    (0..10).for_each(|index| wait_until("a hit", || is_hit(&request_variant(index))));
    let other_client = get("/page")
        .header("Forwarded", "for=192.0.2.2;host=evil.test")
        .header("X-Forwarded-For", "192.0.2.2");
    assert!(is_hit(&env.send_request(other_client)));
    assert_eq!(env.warm_cache(&get("/page")).get_echoed_request().header("accept-language"), None);
}

#[test]
fn page_over_max_page_size_is_forwarded_uncached() {
    let chunk = "x".repeat(600);
    let backend = Backend::start_with_handler(move |mut connection| {
        let chunks =
            format!("258\r\n{chunk}\r\n").repeat(connection.read_message()?.target()[1..].parse().unwrap());
        let head = "HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\nTransfer-Encoding: chunked";
        connection.try_send(format!("{head}\r\n\r\n{chunks}0\r\n\r\n"))
    });
    let proxy = ProxyProcess::start_with_backends(
        &[&backend],
        "[cache]\nmax_page_size = 1000\n[[routes]]\ncache = {}",
    );
    for _ in 0..2 {
        let large = get("/500").send_to(&proxy);
        assert_eq!((large.body.len(), cache_status(&large)), (300_000, "fwd=miss"));
    }
    assert_eq!(wait_for("a hit", || Some(get("/1").send_to(&proxy)).filter(is_hit)).body.len(), 600);
}

#[test]
fn truncated_page_is_not_stored() {
    let backend = Backend::start_with_response(
        "HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\nContent-Length: 9\r\n\r\nhalf",
    );
    let proxy = ProxyProcess::start_with_backends(&[&backend], "[[routes]]\ncache = {}");
    proxy.allow_error("incomplete or invalid response");
    (0..2).for_each(|_| drop(get("/").send_to(&proxy).assert_status(502)));
}

#[test]
fn anonymous_requests_are_served_during_a_store_outage() {
    let mut env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.warm_cache(&get("/teapot"));
    env.redis_mut().stop();
    assert!(is_hit(&env.send_request(get("/teapot"))));
    env.send_request(get("/mug")).assert_status(200);
    env.send_request(post("/teapot")).assert_status(200);
    env.redis_mut().restart(&[]);
    wait_until("the invalidation", || response_number(&get("/teapot").send_to(&env.proxies[1])) > 1);
    env.warm_cache(&get("/mug"));
}

#[test]
fn cache_works_on_a_cluster_and_with_the_minimal_acl() {
    let cluster = RedisDeployment::start(VALKEY, Topology::Cluster, 60_000);
    let acl_settings = format!("user default on nopass ~* &* +@all\nuser gate on >pw {}", read_minimal_acl());
    let restricted_redis = RedisServer::start_with_settings(REDIS, &acl_settings);
    for url in [cluster.url.clone(), format!("redis://gate:pw@{}", restricted_redis.address)] {
        let settings =
            "cache = { store_size = '1 MiB', refresh = { url = 'http://app.test/offers', interval = '1s' } }";
        let env = CacheEnvironment::start_with_store_url(&url, None, settings, "");
        (0..25).for_each(|page| {
            drop(env.send_request(get(&format!("/{page}")).header("Padding", "x".repeat(50_000))))
        });
        wait_until("the refresh", || {
            env.proxies.iter().any(|proxy| proxy.get_metric("page_refreshes_total{result=\"stored") > 0.0)
        });
        env.proxies[0].call_admin_api(build_request("DELETE", "/v1/pages?prefix=/")).assert_status(200);
        env.warm_cache(&get("/teapot"));
        wait_for_views(&env, "app.test/teapot", 2.0);
        env.proxies
            .iter()
            .for_each(|proxy| assert!(!proxy.log().contains("cannot use the store"), "{}", proxy.log()));
    }
}
