//! The results of a run. Their serialized names are the output of `compare --json`.

use serde::Serialize;

#[derive(Serialize)]
pub struct StrategyResult {
    pub strategy: &'static str,
    pub requests: usize,
    /// The latencies are those of the steady traffic scenario.
    pub median_ms: f64,
    pub p99_ms: f64,
    /// The mean size of a request and its response between shopper and proxy, over all scenarios.
    pub bytes_per_request: f64,
    /// The size of the user names and attributes on all servers after the steady traffic scenario.
    pub session_bytes: usize,
    pub replay_worked: bool,
    #[serde(rename = "events")]
    pub scenarios: Vec<ScenarioResult>,
}

#[derive(Default, Serialize)]
pub struct ScenarioResult {
    #[serde(rename = "event")]
    pub name: &'static str,
    pub shoppers: usize,
    /// Shoppers whose cart has fewer items than before the scenario.
    pub carts_lost: usize,
    pub logins_lost: usize,
    /// Acknowledged additions that are missing from a cart that was not lost.
    pub updates_lost: usize,
    /// Requests that got an error response.
    pub refused: usize,
    /// The busiest backend's page views, divided by the mean.
    pub load_skew: f64,
    pub replays_worked: usize,
}
