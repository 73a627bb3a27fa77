//! `sessiongate pages`.

use std::io::{Write, stdout};

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::api_client::{ApiClient, ApiOptions};
use super::format::{format_count, format_list};
use super::result::CliResult;
use crate::api_types::{PageRanking, PurgeResult, RefreshSchedule};

const REFRESH_PATH: &str = "/v1/pages/refresh";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    options: ApiOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the most viewed pages
    Top {
        /// The maximum number of pages to list
        #[arg(long, default_value = "20")]
        limit: usize,
    },
    /// Purge a page from the cache of every proxy
    Purge {
        /// A URL, or a path on any host
        url: String,
        /// Purge every page whose URL starts with URL
        #[arg(long)]
        prefix: bool,
    },
    /// List or change the schedule of page refreshes
    Refresh {
        #[arg(requires = "change")]
        url: Option<String>,
        /// Refresh URL at this interval, such as 10s
        #[arg(long, group = "change", requires = "url", value_name = "INTERVAL")]
        every: Option<humantime::Duration>,
        /// Remove URL from the schedule
        #[arg(long, group = "change", requires = "url")]
        stop: bool,
    },
}

pub async fn run(Arguments { action, options }: Arguments) -> CliResult {
    let api = ApiClient::new(&options)?;
    let encode_url = |url: &str| utf8_percent_encode(url, NON_ALPHANUMERIC).to_string();
    let (json_output, text_output) = match action {
        Action::Top { limit } => {
            let ranking: PageRanking =
                api.request_json(Method::GET, &format!("/v1/pages?limit={limit}")).await?;
            let rows = ranking.pages.iter().map(|entry| [format!("{:.0}", entry.views), entry.page.clone()]);
            let empty_message = "no views yet; views are counted only on routes with a cache";
            (json!(ranking), format_list(["VIEWS", "PAGE"], rows, empty_message))
        }
        Action::Purge { url, prefix } => {
            let target = format!("/v1/pages?{}={}", if prefix { "prefix" } else { "url" }, encode_url(&url));
            let result: PurgeResult = api.request_json(Method::DELETE, &target).await?;
            if result.purged == 0 && url.ends_with('*') {
                eprintln!("`*` is not a wildcard; remove it and add --prefix");
            }
            (json!(result), format!("purged {}", format_count(result.purged, "page")))
        }
        Action::Refresh { url, every, .. } => {
            match (url, every) {
                (Some(url), Some(interval)) => {
                    api.put(REFRESH_PATH, &json!({"url": url, "interval": interval.as_secs_f64()})).await?
                }
                (Some(url), None) => api.delete(&format!("{REFRESH_PATH}?url={}", encode_url(&url))).await?,
                (None, _) => {}
            }
            let schedule: RefreshSchedule = api.request_json(Method::GET, REFRESH_PATH).await?;
            let rows = schedule.refresh.iter().map(|page| {
                let source = if page.from_config { "config" } else { "API" };
                [format!("{}s", page.interval), source.into(), page.url.clone()]
            });
            (json!(schedule), format_list(["EVERY", "FROM", "URL"], rows, "no scheduled pages"))
        }
    };
    Ok(writeln!(stdout(), "{}", if options.json { json_output.to_string() } else { text_output })?)
}
