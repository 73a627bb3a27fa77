//! The queue of writes that no response waits for.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use tokio::sync::{Notify, RwLock};

use super::record::Version;
use crate::clock::Millis;
use crate::session::{Policy, SessionId};

pub struct DeferredWrite {
    pub id: SessionId,
    pub realm: String,
    pub policy: Policy,
    pub touch: Option<DeferredTouch>,
    pub requests_lease: bool,
}

#[derive(Clone, Copy)]
pub struct DeferredTouch {
    pub touched_at: Millis,
    /// Of the record as the request found it.
    pub version: Version,
    pub expires_at: Millis,
    pub interval: Millis,
}

#[derive(Default)]
pub struct DeferredWrites {
    writes: Mutex<HashMap<SessionId, DeferredWrite>>,
    pub became_non_empty: Notify,
    /// Each flush holds a read guard, so that a shutdown can wait for it.
    pub flush_lock: RwLock<()>,
}

impl DeferredWrites {
    pub fn update_write(
        &self,
        realm: &str,
        id: SessionId,
        policy: &Policy,
        update: impl FnOnce(&mut DeferredWrite),
    ) {
        let mut writes = self.writes.lock().unwrap_or_else(PoisonError::into_inner);
        if writes.is_empty() {
            self.became_non_empty.notify_one();
        }
        let create_write =
            || DeferredWrite { id, realm: realm.into(), policy: *policy, touch: None, requests_lease: false };
        update(writes.entry(id).or_insert_with(create_write));
    }

    /// Sorted by shard.
    pub fn take_writes(&self) -> Vec<DeferredWrite> {
        let writes = std::mem::take(&mut *self.writes.lock().unwrap_or_else(PoisonError::into_inner));
        let mut writes = Vec::from_iter(writes.into_values());
        writes.sort_by_cached_key(|write| write.id.shard_index());
        writes
    }
}
