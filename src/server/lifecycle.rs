//! State that all threads share: the connection limit, and the progress of a shutdown.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::coarse_timer::sleep_coarsely;

/// A connection cannot be evicted for this long, because its client may be about to send.
const EVICTION_GRACE_PERIOD: Duration = Duration::from_millis(250);

pub struct Lifecycle {
    /// Once set, the readiness probe fails and each response closes its connection.
    pub is_shutting_down: Arc<AtomicBool>,
    /// Cancelled after `shutdown.delay`: the listeners and all idle connections close.
    drain: CancellationToken,
    /// Wakes idle connections, oldest first, so that they close.
    eviction: Notify,
    /// One permit per open connection.
    permits: Arc<Semaphore>,
    max_connections: usize,
}

impl Lifecycle {
    pub fn new(max_connections: usize) -> Arc<Self> {
        Arc::new(Self {
            is_shutting_down: Arc::default(),
            drain: CancellationToken::new(),
            eviction: Notify::new(),
            permits: Arc::new(Semaphore::new(max_connections)),
            max_connections,
        })
    }

    /// At the connection limit, evicts an idle connection to free a permit.
    pub async fn acquire_permit(&self) -> Option<OwnedSemaphorePermit> {
        if self.is_at_limit() {
            self.evict_idle_connection();
        }
        self.permits.clone().acquire_owned().await.ok()
    }

    pub fn is_at_limit(&self) -> bool {
        self.permits.available_permits() == 0
    }

    pub fn connection_count(&self) -> usize {
        crate::telemetry::METRICS.connections.get() as usize
    }

    pub fn evict_idle_connection(&self) {
        self.eviction.notify_one();
    }

    /// Runs `operation` on an idle connection. Fails if the connection is evicted or a drain begins.
    pub async fn run_until_evicted<T>(
        &self,
        operation: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let evicted = async {
            sleep_coarsely(EVICTION_GRACE_PERIOD).await;
            // Created before the check, so that a concurrent `begin_drain` is not missed.
            let notified = self.eviction.notified();
            if !self.drain.is_cancelled() {
                notified.await;
            }
        };
        tokio::select! {
            biased;
            result = operation => result,
            () = evicted => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    }

    pub fn is_shutting_down(&self) -> bool {
        self.is_shutting_down.load(SeqCst)
    }

    pub fn begin_shutdown(&self) {
        self.is_shutting_down.store(true, SeqCst);
    }

    pub fn begin_drain(&self) {
        self.drain.cancel();
        self.eviction.notify_waiters();
    }

    pub async fn wait_until_draining(&self) {
        self.drain.cancelled().await;
    }

    pub async fn wait_until_drained(&self) {
        let _ = self.permits.acquire_many(self.max_connections as u32).await;
    }
}

/// Does nothing unless systemd has set `NOTIFY_SOCKET`.
pub fn notify_systemd(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(cause = error.to_string(), "cannot notify systemd");
    }
}
