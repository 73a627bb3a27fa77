//! Measures the strategies for sharing sessions between backends, on the demo shop.

mod deployment;
mod load_generator;
pub mod report;
mod results;
mod scenario;
mod strategy;

use std::time::Duration;

use axum::BoxError;

use self::deployment::Deployment;
use self::load_generator::LoadGenerator;
pub use self::results::StrategyResult;
use self::scenario::{SCENARIOS, Scenario, run_scenario};
pub use self::strategy::{CompareOptions, STRATEGIES, Strategy};

/// Runs every scenario under `strategy`, and calls `on_scenario_start` with the name of each.
pub async fn measure_strategy(
    strategy: &Strategy,
    options: &CompareOptions,
    on_scenario_start: impl Fn(&str),
) -> Result<StrategyResult, BoxError> {
    let mut deployment = Deployment::start(strategy, options).await?;
    let (mut scenarios, mut steady_latencies) = (Vec::new(), Vec::new());
    let (mut request_count, mut byte_count, mut session_bytes) = (0, 0, 0);
    for (index, (scenario, name)) in (0..).zip(SCENARIOS) {
        on_scenario_start(name);
        let seed = options.seed.wrapping_add(index);
        let load = LoadGenerator::new(deployment.proxy_address, options.shopper_count, seed);
        scenarios.push(run_scenario(scenario, name, &load, &mut deployment).await?);
        let stats = load.stats.take();
        request_count += stats.latencies.len();
        byte_count += stats.byte_count;
        if scenario == Scenario::SteadyTraffic {
            steady_latencies = stats.latencies;
            session_bytes = deployment.count_session_bytes().await?;
        }
    }
    deployment.revoke_sessions_and_stop().await?;
    steady_latencies.sort();
    let get_quantile_ms = |quantile: f64| {
        let index = (steady_latencies.len() as f64 * quantile) as usize;
        steady_latencies.get(index).map_or(0.0, Duration::as_secs_f64) * 1000.0
    };
    Ok(StrategyResult {
        strategy: strategy.name,
        requests: request_count,
        median_ms: get_quantile_ms(0.5),
        p99_ms: get_quantile_ms(0.99),
        bytes_per_request: byte_count as f64 / request_count as f64,
        session_bytes,
        replay_worked: scenarios.iter().any(|result| result.replays_worked > 0),
        scenarios,
    })
}
