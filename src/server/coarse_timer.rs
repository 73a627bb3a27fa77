//! Timers whose deadlines are rounded up to common instants.
//!
//! At a low request rate, each distinct deadline wakes a worker, which costs a large part of a request.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// A sleep is extended by less than its duration divided by this.
const STEPS_PER_DURATION: u32 = 10;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Sleeps for at least `duration`, and at most a tenth longer.
pub fn sleep_coarsely(duration: Duration) -> Sleep {
    let epoch = *EPOCH;
    sleep_until(epoch + round_up(epoch.elapsed() + duration, duration / STEPS_PER_DURATION))
}

fn round_up(time: Duration, step: Duration) -> Duration {
    Duration::from_nanos_u128(time.as_nanos().next_multiple_of(step.as_nanos().max(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_within_one_step_round_up_to_the_same_deadline() {
        let step = Duration::from_millis(50);
        for (millis, expected_millis) in [(500, 500), (501, 550), (549, 550), (550, 550)] {
            assert_eq!(round_up(Duration::from_millis(millis), step), Duration::from_millis(expected_millis));
        }
        assert_eq!(round_up(step, Duration::ZERO), step);
    }
}
