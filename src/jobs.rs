//! Background jobs. Every proxy runs all of them. Leases and atomic store calls coordinate the proxies.

mod expiry;
mod page_refresh;
mod purge_poll;
mod webhooks;

use tokio::task::spawn_local;

use crate::runtime::{SharedRuntime, WorkerContext};
use crate::store::Store;
use crate::telemetry::METRICS;

/// Runs the store's own tasks, expiry, eviction and webhook delivery on the calling thread, which is the main thread.
pub fn spawn_session_jobs(store: &Store, runtime: &SharedRuntime) {
    // The cookie store has no server-side sessions, and no outages.
    let Some(database) = store.as_database() else { return METRICS.store_up.set(1) };
    let store = database.clone();
    spawn_local(async move {
        if let Some(redis) = store.backend.as_redis() {
            redis.run_background_tasks().await;
        }
    });
    spawn_local(expiry::run_expiry_loop(database.clone(), runtime.clone()));
    spawn_local(webhooks::supervise_webhooks(database.clone(), runtime.clone()));
}

/// Runs purge polling and page refresh on one worker's thread, because a refresh needs an upstream pool.
pub fn spawn_page_cache_jobs(worker: &WorkerContext) {
    if let Some(cache) = &worker.page_cache {
        spawn_local(purge_poll::poll_purges(cache.clone(), worker.runtime.clone()));
        spawn_local(page_refresh::supervise_refresh_jobs(cache.clone(), worker.runtime.clone()));
    }
}
