//! `sessiongate sessions`, with the token that the proxy generated.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn sessions_are_listed_shown_watched_and_revoked() {
    let (directory, backend) = (TempDirectory::new(), Backend::start_echo("app"));
    let mut command =
        ProxyProcess::build_command(&directory, &format!("upstreams.app.servers = {:?}", backend.url()));
    let proxy = ProxyProcess::spawn(&directory, command.env_remove("SESSIONGATE_ADMIN_TOKEN"));
    let mode =
        std::os::unix::fs::MetadataExt::mode(&directory.path("sessiongate/admin-token").metadata().unwrap());
    assert_eq!(mode & 0o777, 0o600);
    let build_sessions_command = |arguments: &[&str]| {
        let mut command = build_binary_command(&directory);
        command.arg("sessions").args(arguments).args(["--admin", &proxy.admin_address.to_string()]);
        command
    };
    let run_sessions_command = |arguments: &[&str]| {
        let output = build_sessions_command(arguments).output().unwrap();
        assert!(output.status.success(), "{}", stderr_text(&output));
        stdout_text(&output)
    };
    assert_eq!(run_sessions_command(&["list"]), "no sessions\n");
    let watch = Process::spawn(&mut build_sessions_command(&["watch"]));
    watch.wait_for_log_line("watching");

    let id = post("/")
        .session_login("eve\u{9b}2J\u{202e}")
        .session_set(json!({"note": "\u{1b}[2Jé"}))
        .send_to(&proxy)
        .session_id()
        .unwrap();
    post("/").session_login("a&b").send_to(&proxy);
    assert_eq!(run_sessions_command(&["list"]).lines().count(), 3);
    assert!(run_sessions_command(&["list", "--limit", "1"]).contains("there are more"));
    let outputs =
        [run_sessions_command(&["list"]), run_sessions_command(&["show", &id]), watch.wait_for_log_line(&id)];
    assert!(
        outputs
            .iter()
            .all(|text| text.contains(r"eve\u{9b}2J\u{202e}") && !text.contains(['\u{1b}', '\u{9b}'])),
        "{outputs:?}"
    );
    assert!(outputs[1].contains(r#"data.note   "\u001b[2Jé""#), "{}", outputs[1]);
    let page: Value =
        serde_json::from_str(&run_sessions_command(&["list", "--json", "--user", "a&b"])).unwrap();
    assert_eq!(page["sessions"][0]["user"], "a&b");

    assert_eq!(
        [
            run_sessions_command(&["revoke", &id]),
            run_sessions_command(&["revoke", "--user", "a&b", "--json"])
        ],
        ["revoked 1 session\n", "{\"revoked\":1,\"without_user\":0}\n"]
    );
    assert!(watch.wait_for_log_line("destroyed").contains("note"));
    assert!(stderr_text(&build_sessions_command(&["show", &id]).output().unwrap()).contains("404"));
    assert!(
        stderr_text(
            &build_sessions_command(&["list"]).env("SESSIONGATE_ADMIN_TOKEN", "wrong").output().unwrap()
        )
        .contains("wrong admin token")
    );
    assert!(
        stdout_text(&build_binary_command(&directory).args(["completions", "bash"]).output().unwrap())
            .contains("revoke")
    );
}
