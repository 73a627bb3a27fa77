//! Logging, which never blocks a request.

use std::io::{self, BufWriter, IsTerminal, Stderr, Write, stderr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::METRICS;
use crate::clock::get_uptime_millis;
use crate::config::{LogFormat, LogSettings};

/// When this many lines are queued, further lines are dropped and counted.
const MAX_QUEUED_LINES: usize = 4096;
/// `PIPE_BUF`: a write of this size is atomic, so other processes' output cannot split a line.
const BUFFER_SIZE: usize = 4096;
const BATCH_DELAY: Duration = Duration::from_millis(2);
const MAX_LINES_PER_SECOND: u64 = 10;

/// Logs to standard error. Dropping the guard flushes the queued lines.
pub fn start_logging(settings: &LogSettings) -> WorkerGuard {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES).thread_name("log");
    let (writer, guard) = builder.finish(BatchingWriter(BufWriter::with_capacity(BUFFER_SIZE, stderr())));
    let _ = METRICS.dropped_lines.set(writer.error_counter());
    let layer = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let layer = match settings.format {
        LogFormat::Text => layer.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // Dependencies' events are filtered out, because they could contain header values.
    let filter = Targets::new().with_target("sessiongate", settings.level).with_target("access", Level::INFO);
    tracing_subscriber::registry().with(layer).with(filter).init();
    guard
}

/// Sleeps after each flush, so that lines are written in batches. Waking the log thread for every line
/// would cost as much as the request itself.
struct BatchingWriter(BufWriter<Stderr>);

impl Write for BatchingWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map(|()| std::thread::sleep(BATCH_DELAY))
    }
}

/// A rate limiter, so that an error on every request does not flood the log.
#[derive(Default)]
pub struct Throttle {
    current_second: AtomicU64,
    line_count: AtomicU64,
}

impl Throttle {
    pub fn try_acquire(&self) -> bool {
        let now = get_uptime_millis() / 1000;
        if self.current_second.swap(now, Relaxed) != now {
            self.line_count.store(0, Relaxed);
        }
        self.line_count.fetch_add(1, Relaxed) < MAX_LINES_PER_SECOND
    }
}

/// Logs at the given level, at most `MAX_LINES_PER_SECOND` times a second from each call site.
macro_rules! throttled {
    ($level:ident, $($line:tt)+) => {{
        static THROTTLE: std::sync::LazyLock<$crate::telemetry::Throttle> = std::sync::LazyLock::new(Default::default);
        if THROTTLE.try_acquire() {
            tracing::$level!($($line)+);
        }
    }};
}
pub(crate) use throttled;
