//! The command line: parses the arguments, and runs the commands.

mod api_client;
mod check;
mod compare;
mod config;
mod demo;
mod format;
mod pages;
mod result;
mod run;
mod sessions;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::runtime::LocalRuntime;

use self::result::CliResult;
use crate::config::Options;

/// A reverse proxy that manages sessions for the apps behind it
#[derive(Parser)]
#[command(name = "sessiongate", version, propagate_version = true)]
enum Command {
    /// Run a demo shop on three backends behind the proxy
    Demo(demo::Arguments),
    /// Run the proxy
    Run(Options),
    /// Report every error in the config, and exit with 0 only if there is none
    Check(check::Arguments),
    /// List, show and revoke the sessions of a running proxy
    Sessions(sessions::Arguments),
    /// List the most viewed pages, and purge or refresh cached pages
    Pages(pages::Arguments),
    /// Benchmark the strategies for sharing sessions between backends
    Compare(compare::Arguments),
    #[command(hide = true)]
    DemoBackend(compare::BackendArguments),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages to a directory
    #[command(hide = true)]
    Manual { output_directory: PathBuf },
}

pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Demo(arguments) => block_on(demo::run(arguments)),
        Command::Run(options) => block_on(run::run(options)),
        Command::Check(arguments) => block_on(check::run(arguments)),
        Command::Compare(arguments) => block_on(compare::run(arguments)),
        Command::DemoBackend(arguments) => block_on(compare::run_backend(arguments)),
        Command::Sessions(arguments) => block_on(sessions::run(arguments)),
        Command::Pages(arguments) => block_on(pages::run(arguments)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "sessiongate", &mut script);
            io::stdout().write_all(&script).map_err(Into::into)
        }
        Command::Manual { output_directory } => {
            clap_mangen::generate_to(Command::command(), output_directory).map_err(Into::into)
        }
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` may close the pipe early.
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("sessiongate: {error}");
    ExitCode::FAILURE
}

fn block_on(command: impl Future<Output = CliResult>) -> CliResult {
    let runtime = LocalRuntime::new()?;
    let result = runtime.block_on(command);
    // A blocked DNS lookup must not delay the exit.
    runtime.shutdown_background();
    result
}
