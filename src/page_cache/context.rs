//! One worker's access to the page cache.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use quick_cache::DefaultHashBuilder;

use super::memory::MemoryCache;
use crate::store::{DatabaseStore, StoreBackend, StoreError};
use crate::telemetry::throttled;
use crate::upstream::Pool;

pub struct PageCache {
    pub memory: Arc<MemoryCache>,
    store: Arc<DatabaseStore>,
    pub(super) pool: Rc<Pool>,
    /// The views by page name since the last flush. `Some` while a flush is scheduled.
    pub(super) view_counts: RefCell<Option<HashMap<String, u32, DefaultHashBuilder>>>,
}

impl PageCache {
    pub fn new(memory: Arc<MemoryCache>, store: Arc<DatabaseStore>, pool: Rc<Pool>) -> Rc<Self> {
        Rc::new(Self { memory, store, pool, view_counts: RefCell::default() })
    }

    pub fn get_store(&self) -> &StoreBackend {
        &self.store.backend
    }
}

pub fn log_store_error(error: &StoreError) {
    throttled!(warn, cause = error.cause(), "the page cache cannot use the store");
}
