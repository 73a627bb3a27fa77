//! The wall clock and the monotonic clock.

use std::sync::LazyLock;
use std::time::Instant;

pub type Millis = u64;
pub type Micros = u64;

/// A monotonic clock that fits in an atomic.
pub fn get_uptime_micros() -> Micros {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_micros() as Micros
}

pub fn get_uptime_millis() -> Millis {
    get_uptime_micros() / 1000
}

/// Milliseconds since the Unix epoch.
pub fn get_unix_millis() -> Millis {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as Millis
}
