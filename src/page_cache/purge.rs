//! Removes pages from the store and from every proxy's memory.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::sleep;

use super::context::{PageCache, log_store_error};
use super::memory::MemoryCache;
use crate::store::{PageStore, Purge, StoreResult};

/// How often each proxy reads the store's purge log.
pub const PURGE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A batch of this size blocks the store for about a millisecond.
const BATCH_SIZE: usize = 128;
const MAX_PENDING_INVALIDATIONS: usize = 1000;

/// Returns the number of pages removed from the store, after the other proxies have had time to poll.
pub async fn purge_pages(
    store: &impl PageStore,
    memory: &MemoryCache,
    purges: &[Purge],
) -> StoreResult<usize> {
    // The first publication rejects fills in progress. The second removes pages loaded into memory meanwhile.
    for purge in purges {
        store.publish_purge(purge).await?;
    }
    let mut names = store.list_pages().await?;
    names.retain(|name| purges.iter().any(|purge| purge.matches_page(name)));
    for batch in names.chunks(BATCH_SIZE) {
        store.delete_pages(batch).await?;
    }
    for purge in purges {
        store.publish_purge(purge).await?;
        memory.apply_purge(Some(purge));
    }
    sleep(PURGE_POLL_INTERVAL * 5 / 2).await;
    Ok(names.len())
}

/// RFC 9111 requires this after a successful unsafe request. It returns when the client's next request
/// can no longer find the old page at another proxy.
pub async fn invalidate_page(cache: &PageCache, name: &str) {
    let was_stored_or_ranked = match cache.memory.is_store_up.load(SeqCst) {
        true => remove_from_store(cache.get_store(), name).await.inspect_err(log_store_error).ok(),
        false => None,
    };
    cache.memory.apply_purge(Some(&Purge::for_page(name)));
    match was_stored_or_ranked {
        Some(true) => sleep(PURGE_POLL_INTERVAL * 3 / 2).await,
        Some(false) => {}
        None => {
            let mut pending = cache.memory.lock_pending_invalidations();
            if pending.len() < MAX_PENDING_INVALIDATIONS {
                pending.insert(name.to_owned());
            }
        }
    }
}

/// Repeats the invalidations that failed during a store outage.
pub async fn retry_invalidations(cache: &PageCache) -> StoreResult<()> {
    let get_next_name = || cache.memory.lock_pending_invalidations().first().cloned();
    while let Some(name) = get_next_name() {
        remove_from_store(cache.get_store(), &name).await?;
        cache.memory.lock_pending_invalidations().remove(&name);
    }
    Ok(())
}

/// Returns whether the page was stored or ranked, which is rare for the URL of a POST. The URL may hold a
/// secret, so `name` is written only if the store has it already.
async fn remove_from_store(store: &impl PageStore, name: &str) -> StoreResult<bool> {
    store.publish_purge(&Purge::for_bucket(name)).await?;
    let was_stored_or_ranked = store.delete_pages(&[name.to_owned()]).await? > 0;
    if was_stored_or_ranked {
        store.publish_purge(&Purge::for_page(name)).await?;
    }
    Ok(was_stored_or_ranked)
}
