//! Metrics, logs and traces. None of them ever contains a token or an attribute value.

mod logs;
mod metrics;
mod otlp;
pub mod trace;

pub(crate) use self::logs::throttled;
pub use self::logs::{Throttle, start_logging};
pub use self::metrics::{CacheResult, METRICS, RequestMetrics, Traffic};
