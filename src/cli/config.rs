//! Loads the config for a command.

use std::path::PathBuf;

use super::format::format_count;
use super::result::CliResult;
use crate::config::{Config, LoadResult, Options};

/// Prints the diagnostics, and fails if any is an error. Returns the config and the files it was read from.
pub fn load_config(options: &Options) -> CliResult<(Config, Vec<PathBuf>)> {
    let LoadResult { config, diagnostics, files } = Config::load(options);
    eprint!("{diagnostics}");
    let error_count = diagnostics.count_errors();
    Ok((config.ok_or_else(|| format!("the config has {}", format_count(error_count, "error")))?, files))
}
