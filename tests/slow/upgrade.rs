//! A rolling upgrade and a rollback, with release 0.1.0 and the current binary on one Redis.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::support::*;

/// Builds the release from its source in `tests/fixtures/format-1`.
fn build_release() -> PathBuf {
    let (root, directory) =
        (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")).join("release-0.1.0"));
    std::fs::create_dir_all(&directory).unwrap();
    let run = |command: &mut Command| {
        let output = command.current_dir(&directory).output().unwrap();
        assert!(output.status.success(), "{}", stderr_text(&output));
    };
    run(Command::new("tar").arg("-xzf").arg(root.join("tests/fixtures/format-1/source.tar.gz")));
    // Under another name, it can share the target directory and its compiled dependencies.
    let (manifest, target_directory) = (directory.join("Cargo.toml"), directory.join("../.."));
    let binary_section = "\n[[bin]]\nname = 'sessiongate-release'\npath = 'src/main.rs'\n";
    std::fs::write(&manifest, std::fs::read_to_string(&manifest).unwrap() + binary_section).unwrap();
    run(Command::new(env!("CARGO"))
        .args(["build", "--locked", "--bin", "sessiongate-release", "--target-dir"])
        .arg(&target_directory));
    target_directory.join("debug/sessiongate-release")
}

fn start_release(binary: &Path, config: &str) -> ProxyProcess {
    let directory = TempDirectory::new();
    let template = ProxyProcess::build_command(&directory, config);
    let mut command = Command::new(binary);
    command
        .args(template.get_args())
        .current_dir(directory.root())
        .env("SESSIONGATE_ADMIN_TOKEN", ADMIN_TOKEN);
    ProxyProcess::spawn(&directory, &mut command)
}

#[derive(Default)]
struct Users {
    /// Each live session's cookie, user and count.
    live: Vec<(String, String, u64)>,
    invalid_cookies: Vec<String>,
    login_count: usize,
}

impl Users {
    fn log_in(&mut self, first: &ProxyProcess, second: &ProxyProcess) {
        self.login_count += 1;
        let user = format!("user{}", self.login_count);
        let guest_cookie = post("/").session_set(json!({"n": 1})).send_to(first).session_cookie().unwrap();
        let login = post("/").session_login(&user).cookie(&guest_cookie).send_to(second).assert_status(200);
        self.live.push((login.session_cookie().unwrap(), user, 1));
        self.invalid_cookies.push(guest_cookie);
    }

    /// For each pair of proxies, starts sessions at one, and changes and ends sessions at the other.
    fn exercise(&mut self, proxies: &[&ProxyProcess]) {
        for (first, second) in
            proxies.iter().flat_map(|first| proxies.iter().map(move |second| (*first, *second)))
        {
            (0..5).for_each(|_| self.log_in(first, second));
            let (cookie, _, count) = self.live.last_mut().unwrap();
            run_in_parallel(12, |index| {
                post("/")
                    .session_add(json!({"n": 1}))
                    .cookie(cookie)
                    .send_to([first, second][index % 2])
                    .assert_status(200)
            });
            *count += 12;
            let [destroyed, logged_out, revoked] =
                [0, 1, self.live.len() - 4].map(|index| self.live.remove(index));
            post("/").session_control("destroy").cookie(&destroyed.0).send_to(first).assert_status(200);
            post("/").session_control("logout").cookie(&logged_out.0).send_to(first).assert_status(200);
            let revocation =
                first.call_admin_api(build_request("DELETE", &format!("/v1/sessions?user={}", revoked.1)));
            assert_eq!(revocation.json()["revoked"], 1);
            self.invalid_cookies.extend([destroyed.0, logged_out.0, revoked.0]);
            self.assert_sessions(proxies);
        }
    }

    fn assert_sessions(&self, proxies: &[&ProxyProcess]) {
        for &proxy in proxies {
            for (cookie, user, count) in &self.live {
                let response = get("/account").cookie(cookie).send_to(proxy).assert_status(200);
                assert_eq!(
                    (response.session_user().as_ref(), response.session_data()),
                    (Some(user), json!({"n": count}))
                );
            }
            self.invalid_cookies
                .iter()
                .for_each(|cookie| drop(get("/account").cookie(cookie).send_to(proxy).assert_status(401)));
            let listed = proxy.list_sessions("?limit=1000");
            assert_eq!(listed.iter().filter(|session| !session["user"].is_null()).count(), self.live.len());
        }
    }
}

#[test]
fn rolling_upgrade_and_rollback_log_nobody_out_and_revive_nothing() {
    let (binary, redis, backend) = (build_release(), RedisServer::start(), Backend::start_echo("app"));
    let config = format!(
        "store = {{ url = {:?}, timeout = '10s' }}\nupstreams.app.servers = {:?}\nroutes = [{{ path = '/' }}, {{ path = '/account', session = 'require' }}]",
        redis.url(),
        backend.url()
    );
    let (mut users, mut old) = (Users::default(), start_release(&binary, &config));
    users.exercise(&[&old]);

    let new = ProxyProcess::start(&config);
    users.exercise(&[&old, &new]);
    assert_eq!(redis.count_records_of_type("string"), 0);
    let read_detection_time = || redis.run_command::<u64>(&["HGET", FORMAT_KEY, "detected_at"]);
    let first_time = read_detection_time();
    wait_until("the release to be detected again", || read_detection_time() > first_time);

    old.kill();
    let second_new = ProxyProcess::start(&config);
    second_new.wait_for_log_line("writing storage format 1");
    wait_until("the migration", || {
        redis.expire_release_detection();
        users.assert_sessions(&[&new]);
        redis.list_keys("*:recent").is_empty()
    });
    users.exercise(&[&new, &second_new]);
    users.live.iter().take(3).for_each(|(cookie, ..)| new.wait_until_cached(cookie));
    let guest_cookie = post("/").session_set(json!({"cart": 1})).send_to(&new).session_cookie().unwrap();

    let old = start_release(&binary, &config);
    // Until the sessions are back in format 1, the release gives 503 and keeps the cookie.
    old.allow_error("the store");
    for cookie in users.live.iter().map(|(cookie, ..)| cookie).chain([&guest_cookie]) {
        wait_until("the release to read the session", || {
            let response = get("/").cookie(cookie).send_to(&old);
            assert!(
                [200, 503].contains(&response.status()) && response.set_cookie_header().is_none(),
                "{response:?}"
            );
            response.status() == 200
        });
    }
    wait_until("both proxies to detect the release", || {
        [&new, &second_new].iter().all(|proxy| proxy.log().matches("writing storage format 1").count() == 2)
    });
    wait_until("the migration back", || redis.list_keys("*:activity").is_empty());
    users.exercise(&[&old, &new]);
}
