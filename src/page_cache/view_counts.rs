//! Counts page views per worker, and adds them to the store's ranking in batches.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use super::context::{PageCache, log_store_error};
use crate::config::PageLimits;
use crate::store::PageStore;

const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// Until the next flush, views of further pages are not counted.
const MAX_COUNTED_PAGES: usize = 10_000;
/// A batch of this size blocks the store for about a millisecond.
const BATCH_SIZE: usize = 250;

pub fn count_view(cache: &Rc<PageCache>, page_name: &str, limits: PageLimits) {
    let mut view_counts = cache.view_counts.borrow_mut();
    let view_counts = view_counts.get_or_insert_with(|| {
        tokio::task::spawn_local(flush_view_counts(cache.clone(), limits));
        HashMap::default()
    });
    if let Some(count) = view_counts.get_mut(page_name) {
        *count += 1;
    } else if view_counts.len() < MAX_COUNTED_PAGES {
        view_counts.insert(page_name.to_owned(), 1);
    }
}

async fn flush_view_counts(cache: Rc<PageCache>, limits: PageLimits) {
    tokio::time::sleep(FLUSH_INTERVAL).await;
    let view_counts: Vec<_> = cache.view_counts.take().into_iter().flatten().collect();
    for batch in view_counts.chunks(BATCH_SIZE) {
        if let Err(error) = cache.get_store().count_views(batch, &limits).await {
            return log_store_error(&error);
        }
    }
}
