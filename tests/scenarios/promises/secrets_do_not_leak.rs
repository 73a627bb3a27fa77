use serde_json::json;

use crate::support::*;

test_each_store!(store_log_and_metrics_contain_no_secrets);

fn store_log_and_metrics_contain_no_secrets(store_kind: StoreKind) {
    let env = TestEnvironment::start_with_settings(store_kind, "log = { access = true, level = 'debug' }");
    let mut browser = env.new_browser();
    let mut secrets = Vec::new();
    for request in [
        get("/?key=s3cret").session_set(json!({"card": "s3cret"})),
        get("/").session_login("ada"),
        get("/").session_control("rotate"),
    ] {
        let response = browser.send_ok(request);
        assert!(response.headers.iter().all(|(name, _)| !name.to_lowercase().starts_with("x-session")));
        assert_eq!(response.get_echoed_request().header("cookie"), None);
        secrets.push(browser.cookie.split('.').nth(1).unwrap().to_owned());
    }
    let dump = env.dump_store();
    assert!(dump.contains("ada") && secrets.iter().all(|secret| !dump.contains(secret)));

    env.allow_error("refused a session change");
    let invalid_writes = [
        get("/").response_header("X-Session-Set", r#"{"card": s3cret}"#),
        get("/").session_add(json!({"card": "s3cret"})),
        get("/").session_push(json!({"card": "s3cret"})),
        get("/").session_set(json!({"card": "s3cret".repeat(1000)})),
    ];
    let mut output: String =
        invalid_writes.map(|request| browser.send(request).assert_status(502).text()).concat();
    browser.send(build_request("TRACE", "/")).assert_status(405);
    wait_until("the access log", || {
        env.log().lines().filter(|line| line.contains("request_id") && !line.contains("DEBUG")).count() == 12
    });
    output += &env.log();
    output.extend(env.proxies.iter().map(|proxy| get("/metrics").send_to(proxy.admin_address).text()));
    secrets.push("s3cret".into());
    assert!(secrets.iter().all(|secret| !output.contains(secret)), "{output}");
}

#[test]
fn session_responses_are_private_for_shared_caches() {
    let env = TestEnvironment::start(StoreKind::Redis);
    let get_cache_control = |response: HttpMessage| response.header("cache-control").map(str::to_owned);
    let build_public_request = || get("/").response_header("Cache-Control", "public, max-age=600");
    let mut browser = env.new_browser();

    let first = browser.send_ok(
        build_public_request()
            .response_header("Cache-Control", "s-maxage=9")
            .response_header("CDN-Cache-Control", "max-age=9")
            .response_header("Surrogate-Control", "max-age=9"),
    );
    assert_eq!((first.header("cdn-cache-control"), first.header("surrogate-control")), (None, None));
    assert_eq!(get_cache_control(first).unwrap(), "private, max-age=600");
    assert_eq!(get_cache_control(browser.get_session()), None);

    browser.send_ok(get("/").session_set(json!({"cart": 1})));
    assert_eq!(get_cache_control(browser.get_session()).unwrap(), "private");
    assert_eq!(
        get_cache_control(
            browser.send_ok(get("/").response_header("Cache-Control", r#"private="a, public", max-age=5"#))
        )
        .unwrap(),
        "private, max-age=5"
    );
    assert_eq!(get_cache_control(browser.send_ok(build_public_request())).unwrap(), "public, max-age=600");
    assert_eq!(get_cache_control(browser.send_ok(get("/static"))), None);

    for name in ["X-Session-User", "remote_user"] {
        let varied = get("/lazy")
            .response_header("Cache-Control", "public")
            .response_header("Vary", format!("Accept, {name}"))
            .send_to(&env);
        assert!(varied.header_values("vary").contains(&"Cookie"));
        assert_eq!(get_cache_control(varied).unwrap(), "private");
    }
}

#[test]
fn a_reported_user_or_any_vault_cookie_makes_responses_private() {
    let (_backend, proxy) = start_echo_proxy_with_config("session.vault.cookies = ['app']");
    let (mut reported, mut vaulted) = (proxy.new_browser(), proxy.new_browser());
    reported.get_session();
    let response = reported.get_session();
    assert_eq!(response.header("cache-control"), None);
    let path = format!("/v1/sessions/{}", response.get_echoed_request().header("x-session-id").unwrap());
    proxy.call_admin_api(build_request("PATCH", &path).json(json!({"user": "ada"}))).assert_status(200);
    vaulted.send_ok(get("/").response_header("Set-Cookie", "app=1; Path=/other"));

    for mut browser in [reported, vaulted] {
        let response = browser.get_session();
        assert_eq!(response.get_echoed_request().header("cookie"), None);
        assert_eq!(response.header("cache-control"), Some("private"));
    }
}

const NAMESPACE_SPELLINGS: [&str; 4] =
    ["X-Session-Sett", "X_Session_Set", "x.session-login", "X-Session-Data"];

#[track_caller]
fn assert_warns_without_value(proxy: &ProxyProcess, header: &str) {
    let line = proxy.wait_for_log_line(&format!("header={:?}", header.to_lowercase()));
    assert!(line.contains("WARN") && line.contains("upstream=\"app\""), "{line}");
    assert!(!proxy.log().contains("s3cret"));
}

#[test]
fn session_namespace_response_headers_are_stripped() {
    let backend = Backend::start_echo("app");
    let routes =
        "[[routes]]\n[[routes]]\npath = '/off'\nsession = 'off'\n[[routes]]\npath = '/cached'\ncache = {}";
    let proxy = ProxyProcess::start_with_backends(&[&backend], routes);
    for name in NAMESPACE_SPELLINGS {
        for target in ["/", "/off", "/cached", "/cached"] {
            for status in [200, 304, 404] {
                let request =
                    get(target).header("Status", status).response_header("Cache-Control", "max-age=60");
                let response = request.response_header(name, "s3cret").send_to(&proxy).assert_status(status);
                assert_eq!(response.header(name), None, "{target} {status}");
            }
        }
        // The throttle may have dropped this name's earlier warnings.
        wait_until("the warning", || {
            get("/off").response_header(name, "s3cret").send_to(&proxy);
            proxy.log().contains(&name.to_lowercase())
        });
        assert_warns_without_value(&proxy, name);
    }
}

#[test]
fn session_namespace_is_stripped_from_101_responses_and_trailers() {
    let backend = Backend::start_with_handler(|mut connection| {
        let is_upgrade = connection.read_message()?.header("upgrade").is_some();
        connection.try_send(if is_upgrade {
            "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\nX-Session-Sett: s3cret\r\n\r\n"
        } else {
            "HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\
             Trailer: X_Session_Late, X-Session-Set, Checksum\r\n\r\n\
             1\r\na\r\n0\r\nX_Session_Late: s3cret\r\nX-Session-Set: s3cret\r\nChecksum: 1\r\n\r\n"
        })
    });
    let proxy = ProxyProcess::start_with_backends(&[&backend], "");
    let trailers = get("/").header("TE", "trailers").send_to(&proxy).assert_status(200).trailers;
    assert_eq!(trailers.iter().map(|(_, value)| value.as_str()).collect::<Vec<_>>(), ["1"]);
    let upgrade_response = get("/")
        .header("Connection", "upgrade")
        .header("Upgrade", "websocket")
        .send_to(&proxy)
        .assert_status(101);
    assert_eq!(upgrade_response.header("x-session-sett"), None);
    for name in ["X_Session_Late", "X-Session-Set", "X-Session-Sett"] {
        assert_warns_without_value(&proxy, name);
    }
}

#[test]
fn configured_headers_in_the_session_namespace_are_kept() {
    let backend = Backend::start_echo("app");
    let settings = "[session]\ntoken_header = 'X-Session-Token'
        [[routes]]\nset_response_headers = { X-Session-Region = 'eu' }";
    let proxy = ProxyProcess::start_with_backends(&[&backend], settings);
    let request =
        get("/").header("X-Session-Token", "new").header("X-Session-Hint", "client").session_login("ada");
    let response = request.response_header("X-Session-Region", "us").send_to(&proxy);
    assert_eq!(response.header("x-session-region"), Some("eu"));
    assert_eq!(response.get_echoed_request().header("x-session-hint"), Some("client"));
    let token = response.header("x-session-token").unwrap();
    assert_eq!(
        get("/").header("X-Session-Token", token).send_to(&proxy).session_user().as_deref(),
        Some("ada")
    );
    assert!(!proxy.log().contains("x-session-login"), "a valid command causes no warning");
}
