//! Header rules apply to every spelling that a backend may normalize to the same name, such as `X_Foo`
//! for `X-Foo`.

use super::*;

#[test]
fn credential_or_override_header_bypasses_the_cache_in_any_spelling() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    let names = [
        "SSL_CLIENT_S_DN",
        "SSL.Client.Verify",
        "X_Client_DN",
        "X_ORIGINAL_URL",
        "X.Rewrite_Url",
        "X_HTTP_METHOD_OVERRIDE",
        "X_Method~Override",
        "If_Match",
        "If_Unmodified_Since",
    ];
    for (index, name) in names.into_iter().enumerate() {
        let request = get(&format!("/{index}"));
        let response = env.send_request(request.clone().header(name, "marker"));
        assert_eq!(
            (cache_status(&response), response.get_echoed_request().header(name)),
            ("fwd=bypass", Some("marker")),
            "{name}"
        );
        assert!(!env.warm_cache(&request).text().contains("marker"), "{name}");
    }
}

#[test]
fn cache_fill_drops_credentials_and_conditions_in_any_spelling() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "same_for_everyone = true");
    for name in ["SSL_CLIENT_S_DN", "If_None_Match", "If_Modified_Since"] {
        let request = get(&format!("/{name}"));
        env.send_request(request.clone().header(name, "marker"));
        assert!(!env.warm_cache(&request).text().contains("marker"), "{name}");
    }
}

#[test]
fn each_spelling_of_a_vary_header_selects_its_own_variant() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    for vary in ["X-Foo", "x_foo"] {
        let target = format!("/{vary}");
        env.origin.set_response_headers(&target, &[MAX_AGE_60, ("Vary", vary)]);
        for name in ["X_Foo", "X-Foo", "X.Foo"] {
            assert_eq!(
                env.warm_cache(&get(&target).header(name, "marker")).get_echoed_request().header(name),
                Some("marker")
            );
        }
        assert!(!env.warm_cache(&get(&target)).text().contains("marker"));
    }
}

#[test]
fn scheduled_page_does_not_match_its_vary_header_in_another_spelling() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    env.origin.set_response_headers("/offers", &[("Vary", "X-Foo")]);
    env.schedule_refresh("/offers");
    env.warm_cache(&get("/offers"));
    assert_eq!(
        env.send_request(get("/offers").header("X_Foo", "marker")).get_echoed_request().header("x_foo"),
        Some("marker")
    );
}

#[test]
fn page_that_varies_on_the_client_in_any_spelling_is_not_stored() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    for vary in ["X_Forwarded_For", "X.Real.IP", "X_Request_Id"] {
        let target = format!("/{vary}");
        env.origin.set_response_headers(&target, &[MAX_AGE_60, ("Vary", vary)]);
        assert_eq!([(); 2].map(|()| response_number(&env.send_request(get(&target)))), [1, 2], "{vary}");
    }
}

#[test]
fn header_set_or_removed_by_the_proxy_is_replaced_in_any_spelling() {
    let settings = "[[routes]]\npath = '/mesh'\ncache = {}
        set_request_headers = { X-Forwarded-Client-Cert = '', X_Forwarded_Proto = 'https' }";
    let env = CacheEnvironment::start(StoreKind::Redis, settings, "");
    let names = ["X_Forwarded_Client_Cert", "X_Request_Id", "Transfer_Encoding"];
    let page =
        env.send_request(names.iter().fold(get("/mesh"), |request, name| request.header(name, "marker")));
    assert_eq!(cache_status(&page), "fwd=uri-miss; fwd-status=200; stored");
    assert!(!page.text().contains("marker"), "{}", page.text());
    assert_eq!(page.get_echoed_request().header("x-forwarded-proto"), None);
}

#[test]
fn private_response_loses_cdn_directives_in_any_spelling() {
    let env = CacheEnvironment::start(StoreKind::Redis, "", "");
    let names = ["CDN_Cache_Control", "Surrogate_Control", "X_Accel_Expires"];
    let response = env.send_request(
        names
            .iter()
            .fold(get("/own").session_login("ada"), |request, name| request.response_header(name, "60")),
    );
    assert_eq!(names.map(|name| response.header(name)), [None; 3]);
}
