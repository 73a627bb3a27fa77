//! Command lines and environment values for the sessiongate binary.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{TempDirectory, build_binary_command, stderr_text};

/// Runs a `sessiongate check` command, and returns whether the config is valid, and the report.
pub fn run_check(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{}", stderr_text(&output));
    (output.status.success(), stderr_text(&output))
}

/// Runs `sessiongate check` on `config`, which is saved as `gate.toml`.
pub fn check_config(config: impl AsRef<[u8]>) -> (bool, String) {
    check_config_with_flags(config, &[])
}

pub fn check_config_and_connect(config: impl AsRef<[u8]>) -> (bool, String) {
    check_config_with_flags(config, &["--connect"])
}

fn check_config_with_flags(config: impl AsRef<[u8]>, flags: &[&str]) -> (bool, String) {
    let directory = TempDirectory::new();
    directory.write_file("gate.toml", config);
    run_check(build_binary_command(&directory).arg("check").args(flags).args(["--config", "gate.toml"]))
}

/// `sessiongate demo` on ephemeral ports.
pub fn build_demo_command(directory: &TempDirectory) -> Command {
    let mut command = build_binary_command(directory);
    command.args(["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
    command
}

/// A `SESSIONGATE_KEYS` value with one key for each of `key_bytes`: that byte, 32 times.
pub fn encode_keys(key_bytes: &[u8]) -> String {
    key_bytes.iter().map(|&byte| BASE64_STANDARD.encode([byte; 32])).collect::<Vec<_>>().join(",")
}
