//! Invalidates pages in memory by bucket, without a scan and without a hash on each hit.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// For each bucket, the process's purge count at its latest purge. Allocated by the first one.
#[derive(Default)]
pub struct PurgedBuckets(OnceLock<Box<[AtomicU64]>>);

impl PurgedBuckets {
    pub fn record_purge(&self, bucket: u16, purge_count: u64) {
        let counts = self.0.get_or_init(|| (0..=u16::MAX).map(|_| AtomicU64::new(0)).collect());
        counts[usize::from(bucket)].fetch_max(purge_count, SeqCst);
    }

    pub fn is_purged_since(&self, bucket: u16, purge_count: u64) -> bool {
        self.0.get().is_some_and(|counts| counts[usize::from(bucket)].load(SeqCst) > purge_count)
    }
}
