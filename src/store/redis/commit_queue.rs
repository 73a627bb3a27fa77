//! Combines this process's concurrent commits on one session, so that they do not conflict with each other.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::session::{SHARD_COUNT, SessionId};

/// A realm and an id.
pub type SessionName = (String, SessionId);

/// Has a queue for each session whose commit task is running.
pub struct CommitQueues<T>([Mutex<HashMap<SessionName, Vec<T>>>; SHARD_COUNT as usize]);

impl<T> CommitQueues<T> {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }

    fn lock_partition(&self, (_, id): &SessionName) -> MutexGuard<'_, HashMap<SessionName, Vec<T>>> {
        self.0[usize::from(id.shard_index())].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns true if the caller must start the session's task.
    pub fn enqueue_item(&self, name: SessionName, item: T) -> bool {
        let mut partition = self.lock_partition(&name);
        let entry = partition.entry(name);
        let is_new = matches!(entry, Entry::Vacant(_));
        entry.or_insert_with(|| Vec::with_capacity(1)).push(item);
        is_new
    }

    /// Takes all queued items. If there are none, it removes the queue, and the task must end.
    pub fn take_batch(&self, name: &SessionName) -> Option<Vec<T>> {
        let mut partition = self.lock_partition(name);
        let batch = partition.get_mut(name).map(std::mem::take).filter(|batch| !batch.is_empty());
        if batch.is_none() {
            partition.remove(name);
        }
        batch
    }
}
