//! The shop and the dashboard in headless Chromium. Screenshots go to `target/tmp`.

use std::net::SocketAddr;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

/// Logs the page's requests in `requests`. A response to a request that starts with `delayedPrefix`
/// reaches the page only when its callback in `delayed` is called.
const FETCH_RECORDER: &str = "((fetch) => {
    Object.assign(window, { requests: [], delayed: [], delayedPrefix: null });
    window.fetch = async (url, options) => {
        const line = `${options.method} ${url}`;
        requests.push(line);
        const isDelayed = delayedPrefix && line.startsWith(delayedPrefix);
        const response = await fetch(url, options);
        if (isDelayed) await new Promise((resolve) => delayed.push(resolve));
        return response;
    };
})(window.fetch)";

const FIRST_REVOKE_BUTTON: &str = "#sessions tr:first-child button";
const DRAIN_BUTTON: &str = "#servers button";

struct Chromium {
    address: SocketAddr,
    session_path: String,
    _driver: Process,
}

impl Chromium {
    fn start() -> Self {
        let address = reserve_address();
        let driver = Process::spawn(Command::new("chromedriver").arg(format!("--port={}", address.port())));
        driver.wait_for_log_line("started successfully");
        let flags = "--headless --hide-scrollbars --window-size=1280,900 --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --no-proxy-server";
        let mut flags: Vec<&str> = flags
            .split_whitespace()
            .chain(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
            .collect();
        flags.extend(rustix::process::getuid().is_root().then_some("--no-sandbox"));
        let mut chromium = Self { address, session_path: "/session".into(), _driver: driver };
        let new_session = chromium.send_command(
            post,
            "",
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}}),
        );
        chromium.session_path = format!("/session/{}", new_session.unwrap()["sessionId"].as_str().unwrap());
        chromium
    }

    fn send_command(
        &self,
        build_method_request: fn(&str) -> RequestBuilder,
        path: &str,
        body: Value,
    ) -> Result<Value, String> {
        let response = build_method_request(&format!("{}{path}", self.session_path))
            .header("Host", self.address)
            .json(body)
            .send_to(self.address);
        if response.status() == 200 { Ok(response.json()["value"].take()) } else { Err(response.text()) }
    }

    fn open(&self, address: SocketAddr) {
        self.send_command(post, "/url", json!({"url": format!("http://{address}/")})).unwrap();
    }

    fn find_element(&self, selector: &str) -> Option<Value> {
        self.send_command(post, "/element", json!({"using": "css selector", "value": selector})).ok()
    }

    fn send_element_command(&self, selector: &str, action: &str, body: Value) {
        wait_for(selector, || {
            let reference = self.find_element(selector)?;
            let element = reference.as_object()?.values().next()?.as_str()?;
            self.send_command(post, &format!("/element/{element}/{action}"), body.clone()).ok()
        });
    }

    fn click(&self, selector: &str) {
        self.send_element_command(selector, "click", json!({}));
    }

    fn type_text(&self, selector: &str, text: &str) {
        self.send_element_command(selector, "clear", json!({}));
        self.send_element_command(selector, "value", json!({"text": text}));
    }

    /// Types `text` and presses Enter.
    fn submit_text(&self, selector: &str, text: &str) {
        self.type_text(selector, &format!("{text}\u{e007}"));
    }

    fn send_mouse_actions(&self, actions: &[Value]) -> Option<Value> {
        self.send_command(
            post,
            "/actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]}),
        )
        .ok()
    }

    fn move_pointer_to(&self, selector: &str) {
        wait_for(selector, || {
            let origin = self.find_element(selector)?;
            self.send_mouse_actions(&[json!({"type": "pointerMove", "origin": origin, "x": 0, "y": 0})])
        });
    }

    /// Moves the pointer onto the button, and waits until the button accepts a click.
    fn hover_button(&self, selector: &str) {
        wait_for(selector, || {
            self.move_pointer_to(selector);
            self.find_element(&format!("{selector}:hover:not([aria-disabled=true])"))
        });
    }

    fn press_mouse(&self) {
        self.send_mouse_actions(&[json!({"type": "pointerDown", "button": 0})]).unwrap();
    }

    fn release_mouse(&self) {
        self.send_mouse_actions(&[json!({"type": "pointerUp", "button": 0})]).unwrap();
    }

    /// Clicks at the pointer's position, whichever element is there.
    fn click_at_pointer(&self) {
        self.press_mouse();
        self.release_mouse();
    }

    fn click_button(&self, selector: &str) {
        self.hover_button(selector);
        self.click_at_pointer();
    }

    /// WebDriver cannot set an event's click count or repeat flag, but the DevTools protocol can.
    fn send_devtools_command(&self, command: &str, parameters: Value) {
        self.send_command(post, "/goog/cdp/execute", json!({"cmd": command, "params": parameters})).unwrap();
    }

    /// Double-clicks the button. The dashboard refreshes between the two clicks.
    fn double_click_button(&self, selector: &str) {
        self.hover_button(selector);
        let bounds = self.evaluate(&format!("document.querySelector({selector:?}).getBoundingClientRect()"));
        let [x, y] = ["x", "y"].map(|axis| bounds[axis].as_f64().unwrap() + 10.0);
        for click_count in [1, 2] {
            for kind in ["mousePressed", "mouseReleased"] {
                let event =
                    json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": click_count});
                self.send_devtools_command("Input.dispatchMouseEvent", event);
            }
            self.wait_for_refresh();
        }
    }

    /// Holds Enter down on the element. The dashboard refreshes between the key's repeats.
    fn hold_enter_key(&self, selector: &str) {
        wait_for(selector, || self.find_element(&format!("{selector}:not([aria-disabled=true])")));
        self.evaluate(&format!("document.querySelector({selector:?}).focus()"));
        for is_repeat in [false, true, true] {
            let event = json!({"type": "keyDown", "key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13, "autoRepeat": is_repeat});
            self.send_devtools_command("Input.dispatchKeyEvent", event);
            self.wait_for_refresh();
        }
        self.send_devtools_command("Input.dispatchKeyEvent", json!({"type": "keyUp", "key": "Enter"}));
    }

    fn open_dashboard(proxy: &ProxyProcess) -> Self {
        let chromium = Self::start();
        chromium.open(proxy.admin_address);
        chromium.evaluate(FETCH_RECORDER);
        chromium.submit_text("#token", ADMIN_TOKEN);
        chromium.wait_for_refresh();
        chromium
    }

    /// Returns once a refresh that began after this call has been rendered.
    fn wait_for_refresh(&self) {
        let count_polls =
            || self.evaluate("requests.filter((line) => line == 'GET v1/status').length").as_u64();
        let initial_count = count_polls().unwrap();
        // An action starts one refresh beside the polling loop, whose own refreshes never overlap.
        wait_until("a refresh", || count_polls() >= Some(initial_count + 3));
    }

    fn list_write_requests(&self) -> Value {
        self.evaluate("requests.filter((line) => !line.startsWith('GET'))")
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.send_command(
            post,
            "/execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
        .unwrap_or_default()
    }

    #[track_caller]
    fn wait_for_text(&self, selector: &str, text: &str) {
        let expression = format!("document.querySelector({selector:?})?.innerText.includes({text:?})");
        wait_until(&format!("{text:?} in {selector}"), || self.evaluate(&expression) == true);
    }

    fn save_screenshot(&self, name: &str) {
        let png = BASE64_STANDARD
            .decode(self.send_command(get, "/screenshot", json!({})).unwrap().as_str().unwrap())
            .unwrap();
        std::fs::write(format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR")), png).unwrap();
    }
}

impl Drop for Chromium {
    fn drop(&mut self) {
        let _ = self.send_command(|path| build_request("DELETE", path), "", json!({}));
    }
}

#[test]
fn shop_keeps_cart_across_backends_and_dashboard_revokes_session() {
    let directory = TempDirectory::new();
    let proxy = ProxyProcess::spawn(
        &directory,
        build_demo_command(&directory).env("SESSIONGATE_ADMIN_TOKEN", ADMIN_TOKEN),
    );
    let chromium = Chromium::start();
    chromium.open(proxy.address);
    chromium.click("a[href='/products/honey']");
    chromium.wait_for_text(".large", "Heather honey");
    chromium.click(".large button");
    chromium.wait_for_text("#cart", "1 × Heather honey");
    chromium.click(".product-list button[value=teapot]");
    chromium.wait_for_text("#cart", "teapot");
    chromium.submit_text("input[name=user]", "ada");
    chromium.wait_for_text("#user", "ada");
    chromium.click("#switch-amber");
    chromium.wait_for_text("#switch-amber", "Start");
    chromium.wait_for_text("#cart", "€50.70");
    assert_eq!(
        chromium.evaluate("[document.cookie, document.querySelectorAll('#viewed a').length]"),
        json!(["", 1])
    );
    chromium.save_screenshot("shop");

    chromium.open(proxy.admin_address);
    chromium.submit_text("#token", "wrong");
    chromium.wait_for_text("#problem", "admin token");
    chromium.submit_text("#token", ADMIN_TOKEN);
    chromium.wait_for_text("#sessions", "cart.honey");
    chromium.wait_for_text("#store", "answers in");
    for index in 0..12 {
        let mut shopper = proxy.new_browser();
        shopper.send(post("/cart/add").form(format!("sku={}", ["mug", "sencha", "timer"][index % 3])));
        if index % 3 > 0 {
            shopper.send(post("/login").form(format!("user=shopper-{index}")));
        }
        let count_points = || chromium.evaluate("document.querySelector('#rate polyline').points.length");
        let initial_points = count_points();
        wait_until("the request rate plot to update", || {
            (0..=index % 4 * 9).all(|_| shopper.get_session().status() == 200)
                && count_points() != initial_points
        });
    }
    chromium.wait_for_text("#events", "shopper-11");
    chromium.click_button("#servers tr:last-child button");
    chromium.wait_for_text("#servers", "draining");
    chromium.save_screenshot("dashboard");

    let markup = "<img src=x onerror=document.title=1>";
    proxy.call_admin_api(post("/v1/sessions").json(json!({"user": markup, "data": {markup: markup}})));
    chromium.wait_for_text("#events", markup);
    chromium.wait_for_text("#sessions", markup);
    assert_eq!(chromium.evaluate("document.images.length"), 0);
    chromium.click_button(FIRST_REVOKE_BUTTON);
    chromium.wait_for_text("#events", "destroyed");
    chromium.submit_text("#user", "ada");
    chromium.click("#revoke-user");
    chromium.click_button("#confirm");
    chromium.wait_for_text("table:has(#sessions)", "None");
    chromium.open(proxy.address);
    chromium.wait_for_text("#cart", "Nothing yet");
}

#[test]
fn dashboard_lists_top_pages_and_purges_one() {
    let (_backend, proxy) = start_echo_proxy("[[routes]]\ncache = { lifetime = '1h' }");
    let is_hit = |target| get(target).send_to(&proxy).header("cache-status") == Some("sessiongate; hit");
    (0..20).for_each(|_| _ = is_hit("/teapot?colour=red&size=2"));
    is_hit("/mug");
    let chromium = Chromium::open_dashboard(&proxy);
    chromium.wait_for_text("#pages", "app.test/mug");
    chromium.wait_for_text("#pages tr:first-child", "app.test/teapot?colour=red&size=2\t20");
    chromium.save_screenshot("pages");
    chromium.click_button("#pages tr:first-child button");
    wait_until("the purge", || !is_hit("/teapot?colour=red&size=2"));
    assert!(is_hit("/mug"));
}

/// Starts a proxy with a session for each of `users`, and opens its dashboard, which lists the last user
/// first.
fn start_dashboard(users: &[&str]) -> (Backend, ProxyProcess, Chromium) {
    let (backend, proxy) = start_echo_proxy("[[routes]]\ncache = { lifetime = '1h' }");
    users.iter().for_each(|user| create_session(&proxy, user));
    let chromium = Chromium::open_dashboard(&proxy);
    (backend, proxy, chromium)
}

fn create_session(proxy: &ProxyProcess, user: &str) {
    // Sessions are ordered by the millisecond of their last activity.
    sleep_for(2);
    assert_eq!(proxy.call_admin_api(post("/v1/sessions").json(json!({"user": user}))).status(), 201);
}

fn list_users(proxy: &ProxyProcess) -> Value {
    proxy.list_sessions("").iter().map(|session| session["user"].clone()).collect()
}

fn is_draining(proxy: &ProxyProcess) -> bool {
    proxy.call_admin_api(get("/v1/status")).json()["servers"][0]["draining"] == true
}

#[test]
fn double_click_on_revoke_ends_one_session() {
    let (_backend, proxy, chromium) = start_dashboard(&["ada", "bob", "cy"]);
    chromium.double_click_button(FIRST_REVOKE_BUTTON);
    assert_eq!(list_users(&proxy), json!(["bob", "ada"]));
}

#[test]
fn session_rows_do_not_move_under_the_pointer() {
    let (_backend, proxy, chromium) = start_dashboard(&["ada", "bob"]);
    chromium.hover_button(FIRST_REVOKE_BUTTON);
    create_session(&proxy, "cy");
    chromium.wait_for_refresh();
    chromium.press_mouse();
    create_session(&proxy, "dee");
    chromium.wait_for_refresh();
    chromium.release_mouse();
    chromium.wait_for_refresh();
    assert_eq!(list_users(&proxy), json!(["dee", "cy", "ada"]));

    chromium.move_pointer_to("h1");
    chromium.wait_for_text("#sessions tr:first-child", "dee");
}

#[test]
fn click_just_after_a_row_moved_is_ignored() {
    let (_backend, proxy, chromium) = start_dashboard(&["ada"]);
    // Clicks the inserted row and the displaced row as soon as they are rendered.
    chromium.evaluate(
        "new MutationObserver((_, observer) => {
            observer.disconnect();
            document.querySelectorAll('#sessions button').forEach((button) => button.click());
        }).observe(document.querySelector('#sessions'), { childList: true })",
    );
    create_session(&proxy, "bob");
    chromium.wait_for_refresh();
    assert_eq!(list_users(&proxy), json!(["bob", "ada"]));
    chromium.wait_for_text("#result", "Nothing was done");
}

#[test]
fn double_click_or_held_enter_toggles_drain_once() {
    let (_backend, proxy, chromium) = start_dashboard(&[]);
    chromium.double_click_button(DRAIN_BUTTON);
    assert!(is_draining(&proxy));
    chromium.hold_enter_key(DRAIN_BUTTON);
    assert!(!is_draining(&proxy));
    assert_eq!(chromium.list_write_requests(), json!(["POST v1/drain", "POST v1/drain"]));
}

#[test]
fn drain_button_that_changes_during_a_click_does_not_resume() {
    let (_backend, proxy, chromium) = start_dashboard(&[]);
    let server = proxy.call_admin_api(get("/v1/status")).json()["servers"][0].take();
    let set_draining = |drain: bool| {
        let body = json!({"upstream": "app", "server": server["server"], "drain": drain});
        proxy.call_admin_api(post("/v1/drain").json(body));
    };
    chromium.hover_button(DRAIN_BUTTON);
    chromium.press_mouse();
    set_draining(true);
    chromium.wait_for_text(DRAIN_BUTTON, "Resume");
    chromium.wait_for_refresh();
    chromium.release_mouse();
    chromium.wait_for_refresh();
    assert!(is_draining(&proxy));
}

#[test]
fn page_rows_do_not_move_under_the_pointer() {
    let (_backend, proxy, chromium) = start_dashboard(&[]);
    get("/mug").send_to(&proxy);
    chromium.hover_button("#pages button");
    // A higher rank, and longer lists of sessions and events above the pages.
    (0..20).for_each(|_| _ = get("/teapot").send_to(&proxy));
    (0..12).for_each(|_| create_session(&proxy, "ada"));
    wait_until("the ranking", || {
        proxy.call_admin_api(get("/v1/pages")).json()["pages"][0]["page"] == "app.test/teapot"
    });
    chromium.wait_for_refresh();
    chromium.click_at_pointer();
    assert_eq!(chromium.list_write_requests(), json!(["DELETE v1/pages?url=http%3A%2F%2Fapp.test%2Fmug"]));
}

#[test]
fn slow_response_neither_repeats_an_action_nor_hides_its_error() {
    let (_backend, proxy, chromium) = start_dashboard(&["ada"]);
    chromium.hover_button(FIRST_REVOKE_BUTTON);
    chromium.evaluate("[delayedPrefix = 'DELETE']");
    chromium.click_at_pointer();
    chromium.wait_for_refresh();
    chromium.click_at_pointer();
    assert_eq!(chromium.list_write_requests().as_array().unwrap().len(), 1);
    chromium.evaluate("[delayedPrefix = null, delayed.pop()()]");

    chromium.move_pointer_to("h1");
    create_session(&proxy, "bob");
    chromium.wait_for_text("#sessions tr:first-child", "bob");
    chromium.hover_button(FIRST_REVOKE_BUTTON);
    proxy.call_admin_api(build_request("DELETE", "/v1/sessions?user=bob"));
    chromium.click_at_pointer();
    chromium.wait_for_refresh();
    chromium.wait_for_text("#result", "failed");
}

#[test]
fn slow_listing_does_not_replace_a_newer_one() {
    let (_backend, proxy, chromium) = start_dashboard(&["ada"]);
    chromium.evaluate("[delayedPrefix = 'GET v1/sessions']");
    wait_until("a delayed listing", || chromium.evaluate("delayed.length") == 1);
    chromium.evaluate("[delayedPrefix = null]");
    create_session(&proxy, "bob");
    chromium.submit_text("#user", "");
    chromium.wait_for_text("#sessions", "bob");
    // The polling loop stops at its next listing, which would otherwise repair the table.
    chromium.evaluate("[delayedPrefix = 'GET v1/sessions', delayed.pop()()]");
    wait_until("the next listing", || chromium.evaluate("delayed.length") == 1);
    assert_eq!(chromium.evaluate("document.querySelector('#sessions').rows.length"), 2);
}

#[test]
fn log_out_everywhere_confirms_the_user_in_the_search_field() {
    let (_backend, proxy, chromium) = start_dashboard(&["ada", "bob", "bob"]);
    proxy.call_admin_api(post("/v1/sessions").json(json!({})));
    chromium.submit_text("#user", "ada");
    chromium.wait_for_refresh();
    chromium.type_text("#user", "bob");
    chromium.double_click_button("#revoke-user");
    assert_eq!(chromium.list_write_requests(), json!([]));
    chromium.wait_for_text("dialog[open]", "Log out \"bob\" everywhere?");
    chromium.save_screenshot("confirmation");
    chromium.click("#cancel");
    chromium.hold_enter_key("#revoke-user");
    assert_eq!(chromium.list_write_requests(), json!([]));

    chromium.click_button("#confirm");
    chromium.wait_for_text("#result", "Logged out \"bob\" everywhere. Sessions ended: 2.");
    chromium.wait_for_text("#result", "no known user, which this does not cover: 1.");
    assert_eq!(list_users(&proxy), json!([null, "ada"]));
    chromium.save_screenshot("revocation");
}

#[test]
fn user_without_a_listed_session_can_be_logged_out_everywhere() {
    let (_backend, _proxy, chromium) = start_dashboard(&[]);
    let user = "<img src=x> & co";
    chromium.submit_text("#user", user);
    chromium.click("#revoke-user");
    chromium.wait_for_text("dialog[open]", user);
    chromium.click_button("#confirm");
    chromium.wait_for_text("#result", &format!("{user}\" everywhere. Sessions ended: 0."));
    assert_eq!(chromium.list_write_requests(), json!(["DELETE v1/sessions?user=%3Cimg+src%3Dx%3E+%26+co"]));
}
