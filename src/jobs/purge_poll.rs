//! Applies the store's purge log to this process's memory cache.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::page_cache::{PURGE_POLL_INTERVAL, PageCache, log_store_error, retry_invalidations};
use crate::runtime::SharedRuntime;
use crate::store::{PURGE_RETENTION, PageStore};

/// How often a proxy without a page cache checks whether a reload has enabled one.
const CONFIG_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub async fn poll_purges(cache: Rc<PageCache>, runtime: SharedRuntime) {
    let (mut last_applied, mut checkpoint) = (0, None);
    loop {
        if !runtime.load().config.cache.is_enabled {
            sleep(CONFIG_POLL_INTERVAL).await;
            continue;
        }
        // A full Redis can still be read, so a failed retry does not count as an outage.
        let _ = retry_invalidations(&cache).await;
        let result = cache.get_store().list_purges(last_applied).await;
        cache.memory.is_store_up.store(result.is_ok(), SeqCst);
        if let Ok((latest, purges)) = result {
            match purges {
                Some(purges) => purges.iter().for_each(|purge| cache.memory.apply_purge(Some(purge))),
                None => cache.memory.apply_purge(None),
            }
            last_applied = latest;
            trim_purge_log(cache.get_store(), &mut checkpoint, latest).await;
        }
        sleep(PURGE_POLL_INTERVAL).await;
    }
}

/// `checkpoint` is a time and the latest purge at that time. Purges up to it are removed when it is
/// `PURGE_RETENTION` old.
async fn trim_purge_log(store: &impl PageStore, checkpoint: &mut Option<(Instant, u64)>, latest: u64) {
    let (time, up_to) = *checkpoint.get_or_insert((Instant::now(), latest));
    if time.elapsed() >= Duration::from_millis(PURGE_RETENTION) {
        *checkpoint = Some((Instant::now(), latest));
        let _ = store.trim_purges(up_to).await.inspect_err(log_store_error);
    }
}
