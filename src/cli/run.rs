//! `sessiongate run`.

use super::config::load_config;
use super::result::CliResult;
use crate::config::Options;
use crate::server::{Reloader, Server};
use crate::telemetry::start_logging;

pub async fn run(options: Options) -> CliResult {
    let (config, files) = load_config(&options)?;
    let reloader = Reloader::new(options, files);
    let _log_guard = start_logging(&config.log);
    Server::start(config).await?.run(reloader).await;
    Ok(())
}
