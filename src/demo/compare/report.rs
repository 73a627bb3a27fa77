//! Formats the results as table rows, and as a self-contained HTML page.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::results::{ScenarioResult, StrategyResult};
use super::scenario::{SCENARIOS, Scenario};
use super::strategy::CompareOptions;

/// A title, a number of decimal places and a getter. Lower values are better.
type Metric = (&'static str, usize, fn(&StrategyResult) -> f64);

const METRICS: [Metric; 8] = [
    ("carts lost", 0, |result| sum_scenarios(result, |scenario| scenario.carts_lost)),
    ("logins lost", 0, |result| sum_scenarios(result, |scenario| scenario.logins_lost)),
    ("updates lost", 0, |result| sum_scenarios(result, |scenario| scenario.updates_lost)),
    ("refused", 0, |result| sum_scenarios(result, |scenario| scenario.refused)),
    ("skew at NAT", 2, |result| result.scenarios[Scenario::SharedNat as usize].load_skew),
    ("median ms", 2, |result| result.median_ms),
    ("bytes/request", 0, |result| result.bytes_per_request),
    ("session bytes", 0, |result| result.session_bytes as f64),
];

const STYLE: &str = "
body { max-width: 76rem; margin: auto; padding: 1.5rem; color: #20252c; font: 14px/1.4 system-ui, sans-serif }
h1, h2 { margin: 0 0 .4rem } h2 { font-size: 1rem } p { color: #5d6673 }
table { width: 100%; margin-bottom: 1.5rem; border-spacing: 3px; table-layout: fixed } th { font-weight: 500 }
tbody th { width: 10rem; text-align: left } td { padding: .45rem .2rem; border-radius: .3rem; text-align: center; font-size: 12px }
.ok { background: #dff2e5; color: #23633c } .warning { background: #fdeecd } .error { background: #f9d6d1 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: 1.2rem }
rect { fill: #4a7fd6 } text { font-size: 11px }";

fn sum_scenarios(result: &StrategyResult, get_count: fn(&ScenarioResult) -> usize) -> f64 {
    result.scenarios.iter().map(get_count).sum::<usize>() as f64
}

/// Returns a header row, and one row for each strategy.
pub fn build_rows(results: &[StrategyResult]) -> impl Iterator<Item = Vec<String>> {
    let titles = METRICS.map(|(title, ..)| title);
    let header = ["strategy"].into_iter().chain(titles).chain(["replay"]).map(str::to_uppercase).collect();
    let build_row = |result: &StrategyResult| {
        let values = METRICS.map(|(_, precision, get_value)| format!("{:.precision$}", get_value(result)));
        let replay = if result.replay_worked { "worked" } else { "failed" };
        [result.strategy.to_owned()].into_iter().chain(values).chain([replay.to_owned()]).collect()
    };
    std::iter::once(header).chain(results.iter().map(build_row))
}

pub fn render_html(results: &[StrategyResult], options: &CompareOptions) -> String {
    let store = if options.redis_url.is_some() { "Redis" } else { "the embedded SQLite file" };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head { meta charset="utf-8"; title { "The ways to share a session" } style { (PreEscaped(STYLE)) } }
            body {
                h1 { "The ways to share a session" }
                p {
                    (options.shopper_count) " shoppers fill a cart and log in before each scenario, on three backends. The seed is "
                    (options.seed) ", and the central store is " (store) ". Each cell says what was lost."
                }
                table {
                    thead { tr { th width="150" {} @for (_, name) in SCENARIOS { th { (name) } } } }
                    tbody {
                        @for result in results {
                            tr { th { (result.strategy) } @for scenario in &result.scenarios { (render_cell(scenario)) } }
                        }
                    }
                }
                div.plots { @for metric in METRICS { (render_plot(results, metric)) } }
            }
        }
    };
    page.into_string()
}

fn render_cell(result: &ScenarioResult) -> Markup {
    let losses = [
        (result.carts_lost, "carts"),
        (result.logins_lost, "logins"),
        (result.updates_lost, "updates"),
        (result.replays_worked, "replays worked"),
    ];
    let losses = losses.iter().filter(|(count, _)| *count > 0);
    let mut lines: Vec<_> = losses.map(|(count, label)| format!("{count} {label}")).collect();
    let class = if lines.is_empty() { "warning" } else { "error" };
    lines.extend((result.refused > 0).then(|| format!("{} refused", result.refused)));
    lines.extend((result.load_skew >= 2.0).then(|| format!("skew {:.1}", result.load_skew)));
    match lines.is_empty() {
        true => html! { td.ok { "nothing" } },
        false => html! { td class=(class) { @for line in lines { div { (line) } } } },
    }
}

fn render_plot(results: &[StrategyResult], (title, precision, get_value): Metric) -> Markup {
    let max_value = results.iter().map(get_value).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        div {
            h2 { (title) }
            svg viewBox={ "0 0 290 " (results.len() * 19) } role="img" aria-label=(title) {
                @for (row, result) in results.iter().enumerate() {
                    @let width = get_value(result) / max_value * 115.0;
                    text y=(row * 19 + 12) { (result.strategy) }
                    rect x="125" y=(row * 19 + 2) width=(width) height="13" {}
                    text x=(width + 129.0) y=(row * 19 + 12) { (format!("{:.precision$}", get_value(result))) }
                }
            }
        }
    }
}
