//! The state of a client connection that HTTP/1 and HTTP/2 have in common.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::lifecycle::Lifecycle;
use crate::proxy::DownstreamConnection;
use crate::runtime::WorkerContext;

/// How often an active connection checks its timeouts, so that no request needs a timer of its own.
pub const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Connection {
    pub client: Rc<DownstreamConnection>,
    pub worker: Rc<WorkerContext>,
    pub lifecycle: Arc<Lifecycle>,
    /// The count of finished requests and the time, when activity was last observed.
    last_activity: Cell<(u64, Instant)>,
}

pub enum ConnectionActivity {
    Busy,
    /// No request has been in flight for this long.
    Idle(Duration),
    /// The client has read nothing for longer than `http.client_timeout`.
    WriteStalled,
}

impl Connection {
    pub fn new(
        client: Rc<DownstreamConnection>,
        worker: Rc<WorkerContext>,
        lifecycle: Arc<Lifecycle>,
    ) -> Rc<Self> {
        Rc::new(Self { client, worker, lifecycle, last_activity: Cell::new((0, Instant::now())) })
    }

    pub fn check_activity(&self) -> ConnectionActivity {
        let now = Instant::now();
        let completed_count = self.client.completed_count.get();
        let (previous_count, last_active_at) = self.last_activity.get();
        match self.client.blocked_since.get() {
            Some(since) if now - since > self.worker.runtime.load().config.http.client_timeout => {
                ConnectionActivity::WriteStalled
            }
            None if self.client.count_in_flight_requests() == 0 && previous_count == completed_count => {
                ConnectionActivity::Idle(now - last_active_at)
            }
            _ => {
                self.last_activity.set((completed_count, now));
                ConnectionActivity::Busy
            }
        }
    }
}
