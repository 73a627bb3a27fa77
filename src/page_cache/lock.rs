//! The cache lock: within a process, one request fills a page and the others wait for the result.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http::StatusCode;
use tokio::sync::watch;

use super::page::{Page, VariantKey};

/// A page name and a variant.
type LockKey = (String, VariantKey);

#[derive(Clone)]
pub enum FillResult {
    Loaded(Arc<Page>),
    /// `status` is the backend's, which is 304 if it revalidated the page.
    Fetched {
        page: Arc<Page>,
        status: StatusCode,
        is_stored: bool,
    },
    Uncacheable,
    /// The store lacks the page, and the lock holder's request must not cause a fetch.
    NotFetched,
    /// Holds the stale page, if there is one.
    Failed(Option<Arc<Page>>),
}

#[derive(Clone, Default)]
pub struct CacheLocks(Arc<Mutex<HashMap<LockKey, ReadLock>>>);

/// Waits for the result of a fill.
#[derive(Clone)]
pub struct ReadLock(watch::Receiver<Option<FillResult>>);

/// The right to fill a page. Other requests can wait for the fill until this is dropped.
pub struct WritePermit {
    locks: CacheLocks,
    key: LockKey,
    result: watch::Sender<Option<FillResult>>,
}

impl FillResult {
    pub fn get_page(&self) -> Option<&Arc<Page>> {
        match self {
            Self::Loaded(page) | Self::Fetched { page, .. } => Some(page),
            _ => None,
        }
    }
}

impl CacheLocks {
    /// The first caller for `key` also gets the permit. With `accepts_finished_fill`, a caller gets the
    /// page of a fill that is still writing it to the store.
    pub fn acquire_cache_lock(
        &self,
        key: LockKey,
        accepts_finished_fill: bool,
    ) -> (ReadLock, Option<WritePermit>) {
        let mut locks = self.lock_map();
        let is_usable = |lock: &&ReadLock| {
            lock.0.borrow().as_ref().is_none_or(|result| accepts_finished_fill && result.get_page().is_some())
        };
        if let Some(lock) = locks.get(&key).filter(is_usable) {
            return (lock.clone(), None);
        }
        let (result, receiver) = watch::channel(None);
        locks.insert(key.clone(), ReadLock(receiver.clone()));
        (ReadLock(receiver), Some(WritePermit { locks: self.clone(), key, result }))
    }

    /// For each page name that fails `predicate`, the next request starts a new fill.
    pub fn retain_pages(&self, predicate: impl Fn(&str) -> bool) {
        self.lock_map().retain(|(page_name, _), _| predicate(page_name));
    }

    fn lock_map(&self) -> MutexGuard<'_, HashMap<LockKey, ReadLock>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ReadLock {
    /// `None` if the permit was dropped without a result.
    pub async fn wait_for_result(&mut self) -> Option<FillResult> {
        self.0.wait_for(Option::is_some).await.ok()?.clone()
    }
}

impl WritePermit {
    pub fn publish_result(&self, result: FillResult) {
        self.result.send_replace(Some(result));
    }
}

impl Drop for WritePermit {
    fn drop(&mut self) {
        let mut locks = self.locks.lock_map();
        if locks.get(&self.key).is_some_and(|lock| lock.0.same_channel(&self.result.subscribe())) {
            locks.remove(&self.key);
        }
    }
}
