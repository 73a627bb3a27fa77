//! What the proxies share for the page cache: the ranking, the pages, the purges and the schedule.

use bytes::Bytes;

use super::StoreResult;
use super::page_name::{HASHED_QUERY_MARKER, build_page_name, compute_bucket};
use crate::clock::Millis;
use crate::config::{PageLimits, PageUrl};

/// The record that holds a scheduled page.
pub const SCHEDULED_RECORD: &str = "*";
/// A proxy that has missed more purges than this clears its memory cache.
pub(super) const MAX_PURGES: u64 = 4096;
/// A purge stays in the store for between once and twice this long.
pub const PURGE_RETENTION: Millis = 60_000;
pub(super) const MAX_RECORDS_PER_PAGE: usize = 18;
/// The size that a stored page is charged besides its name and records.
pub(super) const PAGE_OVERHEAD: usize = 512;
pub const MAX_SCHEDULED: usize = 1000;
/// Eviction removes the least viewed of this many sampled pages.
pub(super) const EVICTION_SAMPLE_SIZE: usize = 8;

/// A page's name is its host and its target. It has a record for each variant.
///
/// Its score is the time at which its views will have decayed to one. Scores thus keep their order
/// as time passes, and none is rewritten to decay.
#[expect(async_fn_in_trait, reason = "callers name the store's type, so they see that its futures are Send")]
pub trait PageStore {
    async fn count_views(&self, views: &[(String, u32)], limits: &PageLimits) -> StoreResult<()>;

    /// The most viewed first, with their decayed views.
    async fn list_top_pages(&self, count: usize, limits: &PageLimits) -> StoreResult<Vec<(String, f64)>>;

    async fn get_page(
        &self,
        name: &str,
        record_names: &[&str],
        limits: &PageLimits,
    ) -> StoreResult<PageLookup>;

    /// Returns whether the page was stored: it must be admitted, fit, and match no later purge.
    async fn put_page(&self, page: &PageWrite, limits: &PageLimits) -> StoreResult<bool>;

    /// Returns 0 if acquired, or else the current holder's remaining time. A `lease_duration` of 0 releases it.
    async fn acquire_lease(&self, name: &str, lease_duration: Millis) -> StoreResult<Millis>;

    async fn list_pages(&self) -> StoreResult<Vec<String>>;

    /// Returns how many of them were stored or ranked.
    async fn delete_pages(&self, names: &[String]) -> StoreResult<usize>;

    /// Makes all proxies drop the matching pages from memory, and rejects the writes of fetches in flight.
    async fn publish_purge(&self, purge: &Purge) -> StoreResult<()>;

    /// The latest sequence number, and the purges `after` the given one if all of them are still stored.
    async fn list_purges(&self, after: u64) -> StoreResult<(u64, Option<Vec<Purge>>)>;

    /// Removes the purges numbered `up_to` or lower. The sequence continues.
    async fn trim_purges(&self, up_to: u64) -> StoreResult<()>;

    /// Sets a URL's interval, where 0 removes it, unless the schedule is full. Returns the schedule.
    async fn update_schedule(&self, change: Option<(&str, Millis)>) -> StoreResult<Vec<(String, Millis)>>;

    /// The scheduled URLs, with their intervals.
    async fn list_schedule(&self) -> StoreResult<Vec<(String, Millis)>> {
        self.update_schedule(None).await
    }

    async fn is_scheduled(&self, url: &PageUrl) -> StoreResult<bool> {
        let url = url.to_string();
        Ok(self.list_schedule().await?.iter().any(|(scheduled, _)| *scheduled == url))
    }
}

pub struct PageLookup {
    pub is_admitted: bool,
    /// The sequence number of the latest purge.
    pub purge_sequence: u64,
    /// One for each of `record_names`, in order.
    pub records: Vec<Option<Bytes>>,
}

#[derive(Clone)]
pub struct PageWrite {
    pub name: String,
    pub records: Vec<(String, Bytes)>,
    pub ttl: Millis,
    /// The sequence number of the latest purge before the upstream request.
    pub purge_sequence: u64,
    /// It needs no views, and outranks all pages that do.
    pub is_scheduled: bool,
}

/// `=` for one page or `^` for a prefix, then a name whose host may be empty for any. Or `=#` and
/// a bucket's number, which release 0.1.0 treats as an unknown page.
#[derive(Clone)]
pub struct Purge(pub(super) String);

impl Purge {
    pub fn for_page(name: &str) -> Self {
        Self(["=", name].concat())
    }

    /// Matches the page `name` without revealing it.
    pub fn for_bucket(name: &str) -> Self {
        Self(format!("=#{}", compute_bucket(name)))
    }

    pub fn for_url(url: &PageUrl) -> Self {
        Self::for_page(&build_page_name(&url.host, &url.target))
    }

    /// A hash has no prefixes, so a prefix that extends into the query matches all hashed queries of its path.
    pub fn for_prefix(url: &PageUrl) -> Vec<Self> {
        let name = build_page_name(&url.host, &url.target);
        let plain = (!name.contains(HASHED_QUERY_MARKER)).then(|| ["^", &name].concat());
        let hashed = name.split_once('?').map(|(path, _)| ["^", path, HASHED_QUERY_MARKER].concat());
        plain.into_iter().chain(hashed).map(Self).collect()
    }

    pub fn get_bucket(&self) -> Option<u16> {
        self.0.strip_prefix("=#")?.parse().ok()
    }

    pub fn get_exact_name(&self) -> Option<&str> {
        self.0.strip_prefix('=').filter(|name| !name.starts_with(['/', '#']))
    }

    pub fn matches_page(&self, name: &str) -> bool {
        if let Some(bucket) = self.get_bucket() {
            return bucket == compute_bucket(name);
        }
        let (kind, pattern) = self.0.split_at_checked(1).unwrap_or_default();
        let name = if pattern.starts_with('/') { &name[name.find('/').unwrap_or(0)..] } else { name };
        if kind == "^" { name.starts_with(pattern) } else { name == pattern }
    }
}

pub(super) fn compute_decayed_views(score: f64, now: Millis, limits: &PageLimits) -> f64 {
    ((score - now as f64) / limits.half_life as f64).min(64.0).exp2()
}
