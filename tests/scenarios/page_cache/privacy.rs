//! A personalized response is never served to another client.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;

use super::*;

/// One client for each kind of credential or session state: its request headers, and a marker that
/// appears in a response personalized for it.
fn build_identified_clients(env: &CacheEnvironment) -> Vec<(Vec<(&'static str, String)>, String)> {
    let with_session = |request: RequestBuilder| {
        let mut browser = env.new_browser();
        browser.send_ok(request);
        vec![("Cookie", browser.cookie)]
    };
    let build_headers = |name, value: &str| vec![(name, value.to_owned())];
    let mut blob_browser = env.new_browser();
    let handle = blob_browser.send_ok(get("/own/handle")).session_handle();
    build_request("PUT", "/v1/session/blobs/cart")
        .bearer(&handle)
        .body("x")
        .send_to(env.proxies[0].admin_address)
        .assert_status(204);
    let token = with_session(post("/own").session_login("mark-app"))[0].1.replace("sessiongate=", "");
    let clients = [
        (with_session(post("/own").session_login("mark-ada")), "mark-ada"),
        (with_session(post("/own").session_login("mark-bob")), "mark-bob"),
        (with_session(post("/own").session_set(json!({"cart": "mark-cart"}))), "mark-cart"),
        (
            with_session(post("/own").response_header("Set-Cookie", "JSESSIONID=mark-vault; Path=/")),
            "mark-vault",
        ),
        (build_headers("Cookie", &blob_browser.cookie), &handle[..34]),
        (build_headers("X-Pass", &token), "mark-app"),
        (build_headers("Cookie", "_ga=1; PHPSESSID=mark-php"), "mark-php"),
        (build_headers("Authorization", "Basic mark-basic"), "mark-basic"),
        (build_headers("X-Api-Key", "mark-key"), "mark-key"),
        (build_headers("SSL-Client-Subject-DN", "mark-mtls"), "mark-mtls"),
    ];
    clients.map(|(headers, marker)| (headers, marker.to_owned())).into()
}

/// Anonymous clients: their request headers, and a marker that must not be cached either.
fn build_anonymous_clients(env: &CacheEnvironment) -> Vec<(Vec<(&'static str, String)>, String)> {
    let mut empty_session = env.new_browser();
    let id = empty_session.send_ok(get("/own")).session_id().unwrap();
    let build_cookie_headers = |value: &str| vec![("Cookie", value.to_owned())];
    vec![
        (vec![], "no mark".into()),
        (build_cookie_headers("_ga_1=mark-ga; theme=dark"), "mark-ga".into()),
        (build_cookie_headers(&empty_session.cookie), id),
    ]
}

const SETTINGS: &str = "session = { token_header = 'X-Pass', vault.cookies = ['JSESSIONID'] }
    [[routes]]\npath = '/own/handle'\nhandle = true
    [[routes]]\npath = '/same'\ncache = { same_for_everyone = true, lifetime = '1m' }";

#[test]
fn personalized_page_is_never_served_to_another_client() {
    let env = CacheEnvironment::start(
        StoreKind::Redis,
        SETTINGS,
        "lifetime = '1m', ignore_cookies = ['_ga*', 'theme']",
    );
    let (identified, anonymous) = (build_identified_clients(&env), build_anonymous_clients(&env));
    let clients = [&identified[..], &anonymous].concat();
    // The origin is misconfigured: it marks most personalized responses as public.
    let header_sets: [&[(&str, &str)]; 6] = [
        &[],
        &[("Cache-Control", "public, max-age=60")],
        &[("Cache-Control", "public, max-age=60"), ("Vary", "Cookie")],
        &[("Cache-Control", "public, max-age=0, stale-while-revalidate=60")],
        &[("Cache-Control", "public, max-age=60"), ("Set-Cookie", "fresh=1")],
        &[("Cache-Control", "private")],
    ];
    let request_strategy = (0..clients.len() + 4, 0..2_usize);
    let page = (
        any::<bool>(),
        0..header_sets.len(),
        prop::collection::vec(prop::collection::vec(request_strategy, 1..8), 2..4),
    );
    let (page_count, shared_count) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let config = ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..Default::default()
    };
    let result = TestRunner::new(config).run(&page, |(is_same_for_everyone, header_set_index, batches)| {
        let target = format!(
            "/{}/{}/",
            if is_same_for_everyone { "same" } else { "shop" },
            page_count.replace(page_count.get() + 1)
        );
        env.origin.set_response_headers(&target, header_sets[header_set_index]);
        let mut numbers = Vec::new();
        for batch in batches {
            let get_client_index = |index: usize| {
                Some(batch[index].0)
                    .filter(|&client_index| client_index < clients.len())
                    .unwrap_or(identified.len())
            };
            let responses = run_in_parallel(batch.len(), |index| {
                let request = clients[get_client_index(index)]
                    .0
                    .iter()
                    .fold(get(&target), |request, (name, value)| request.header(name, value));
                request.send_to(&env.proxies[batch[index].1]).assert_status(200)
            });
            for (index, response) in responses.iter().enumerate() {
                let (client_index, is_from_cache) =
                    (get_client_index(index), response.header("age").is_some());
                for (other, (_, marker)) in clients.iter().enumerate() {
                    let may_contain_marker = other == client_index && !is_from_cache;
                    prop_assert!(
                        may_contain_marker || !response.text().contains(marker),
                        "client {client_index} received the marker {marker}: {response:?}"
                    );
                }
                let is_identified = client_index < identified.len();
                if is_identified && (!is_same_for_everyone || matches!(header_set_index, 2 | 4 | 5)) {
                    prop_assert!(
                        response.text().contains(&clients[client_index].1),
                        "client {client_index} received an anonymous page: {response:?}"
                    );
                }
                shared_count
                    .set(shared_count.get() + usize::from(numbers.contains(&response_number(response))));
                prop_assert!(
                    header_set_index < 4 || !numbers.contains(&response_number(response)),
                    "{response:?} was shared"
                );
                numbers.push(response_number(response));
            }
        }
        Ok(())
    });
    result.unwrap();
    assert!(shared_count.get() > 50, "only {} responses were shared", shared_count.get());
}

#[test]
fn cached_route_creates_a_session_only_on_write_and_only_for_that_client() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.origin.set_response_headers("/teapot", &[MAX_AGE_60, ("X-Session-Add", "{\"views\":1}")]);
    let (mut guest, mut empty_session) = (env.new_browser(), env.new_browser());
    assert_eq!(guest.send_ok(get("/mug")).session_cookie(), None);
    let id = empty_session.send_ok(get("/own")).session_id();
    for browser in [&mut empty_session, &mut guest] {
        browser.send_ok(get("/teapot"));
        assert_eq!(browser.send_ok(get("/own")).session_data(), json!({"views": 1}));
    }
    assert_eq!(empty_session.send_ok(get("/own")).session_id(), id);
}

#[test]
fn same_for_everyone_page_requires_login_and_touches_the_session() {
    let settings = "session.idle_timeout = '2s'\n[[routes]]\npath = '/manual'\nsession = 'require'\ncache.same_for_everyone = true";
    let env = CacheEnvironment::start(StoreKind::Redis, settings, "");
    let mut ada = env.new_browser();
    ada.send_ok(post("/own").session_login("ada"));
    for _ in 0..12 {
        sleep_for(250);
        let page = ada.send_ok(get("/manual"));
        assert_eq!((response_number(&page), page.header("cache-control")), (1, Some("private, max-age=60")));
    }
    env.send_request(get("/manual")).assert_status(401);
}

#[test]
fn anonymous_session_fetches_private_pages_once_and_shares_public_pages() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.origin.set_response_headers("/basket", &[("Cache-Control", "private")]);
    env.origin.set_response_headers("/by-id", &[MAX_AGE_60, ("Vary", "X-Session-Id")]);
    let mut guest = env.new_browser();
    let id = guest.send_ok(get("/own")).session_id();
    for count in 1..4 {
        let basket = guest.send_ok(get("/basket"));
        assert_eq!((basket.session_id(), response_number(&basket)), (id.clone(), count));
    }
    env.warm_cache(&get("/by-id"));
    assert_eq!(guest.send_ok(get("/by-id")).session_id(), id);
    assert_eq!(env.warm_cache(&get("/teapot").cookie(&guest.cookie)).session_id(), None);
}
