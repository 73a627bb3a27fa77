//! Child processes and temporary directories, which are killed or deleted on drop.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, kill_process};

use super::wait_for;

#[derive(Clone)]
pub struct TempDirectory(Arc<tempfile::TempDir>);

impl TempDirectory {
    pub fn new() -> Self {
        Self(Arc::new(tempfile::tempdir().unwrap()))
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Replaces the file atomically.
    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path("draft"), content).unwrap();
        std::fs::rename(self.path("draft"), self.path(name)).unwrap();
        self.path(name)
    }
}

/// A command for the sessiongate binary, with an empty environment and its state in `directory`.
/// `SESSIONGATE_BINARY` selects another build, such as the last release.
pub fn build_binary_command(directory: &TempDirectory) -> Command {
    let path = std::env::var_os("SESSIONGATE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_sessiongate").into());
    let mut command = Command::new(path);
    command.env_clear().env("XDG_STATE_HOME", directory.root()).current_dir(directory.root());
    command
}

pub fn stdout_text(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout).into()
}

pub fn stderr_text(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

pub struct Process {
    child: Child,
    output: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let (mut pipe, writer) = std::io::pipe().unwrap();
        let spawn_result =
            command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn();
        let child = spawn_result.unwrap_or_else(|error| {
            panic!("cannot run {:?}, which tests/run installs: {error}", command.get_program())
        });
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let output = Arc::new(Mutex::new(Vec::new()));
        let reader_output = output.clone();
        let reader = std::thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(size @ 1..) = pipe.read(&mut buffer) {
                reader_output.lock().unwrap().extend(&buffer[..size]);
            }
        });
        Self { child, output, reader: Some(reader) }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap()).into()
    }

    /// Waits for the first complete line of output that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log_line(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the log"), || {
            let has_exited = self.reader.as_ref().is_none_or(JoinHandle::is_finished);
            let log = self.log();
            let line = log.split_inclusive('\n').find(|line| line.contains(text) && line.ends_with('\n'));
            assert!(line.is_some() || !has_exited, "the process exited without logging {text:?}:\n{log}");
            line.map(|line| line.trim_end().to_owned())
        })
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        if signal == Signal::STOP {
            let read_status = || std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
            super::wait_until("the process to stop", || read_status().contains("State:\tT"));
        }
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        let status = wait_for("the process to exit", || self.child.try_wait().unwrap());
        self.reader.take().map(JoinHandle::join);
        status
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// A numeric field of `/proc/PID/status`, such as `VmRSS` in KiB.
    pub fn read_proc_status(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.split(&format!("{name}:")).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- the output of process {}\n{}",
                self.pid(),
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}
