//! The demo shop.

use serde_json::json;

use crate::support::*;

fn submit_form(browser: &mut Browser, path: &str, form: &str) {
    browser.send(post(path).form(form)).assert_status(303);
}

test_each_store!(cart_and_login_survive_backend_stop_and_proxy_restart);

fn cart_and_login_survive_backend_stop_and_proxy_restart(store_kind: StoreKind) {
    let (directory, redis) =
        (TempDirectory::new(), (store_kind == StoreKind::Redis).then(RedisServer::start));
    let url = redis.as_ref().map(RedisServer::url);
    let arguments = url.as_deref().map_or(Vec::new(), |url| vec!["--store", url]);
    let start_demo = || ProxyProcess::spawn(&directory, build_demo_command(&directory).args(&arguments));
    let proxy = start_demo();
    let mut browser = proxy.new_browser();
    ["teapot", "mug", "mug"]
        .iter()
        .for_each(|sku| submit_form(&mut browser, "/cart/add", &format!("sku={sku}")));
    browser.send_ok(get("/products/honey"));
    submit_form(&mut browser, "/login", "user=%3Cb%3EAda");
    let assert_page_and_get_backend = |browser: &mut Browser| {
        let mut page = browser.get_session().json();
        let backend = page.as_object_mut().unwrap().remove("backend").unwrap();
        assert_eq!(page, json!({"user": "<b>Ada", "cart": {"mug": 2, "teapot": 1}, "viewed": ["honey"]}));
        backend
    };
    for name in ["amber", "birch", "coral"] {
        submit_form(&mut browser, "/backends", &format!("name={name}&on=false"));
        (0..4).for_each(|_| drop(assert_page_and_get_backend(&mut browser)));
    }
    (0..4).for_each(|_| assert_eq!(assert_page_and_get_backend(&mut browser), "coral"));
    submit_form(&mut browser, "/backends", "name=amber&on=true");
    wait_until("amber to serve again", || assert_page_and_get_backend(&mut browser) == "amber");

    drop(proxy);
    let proxy = start_demo();
    browser.proxy_addresses = vec![proxy.address];
    assert_page_and_get_backend(&mut browser);
    assert!(browser.send_ok(get("/").header("Accept", "text/html")).text().contains("&lt;b&gt;Ada"));
}
