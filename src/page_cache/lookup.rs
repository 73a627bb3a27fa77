//! Finds a request's page in memory, or waits for the one fill that all requests for the page share.

use std::rc::Rc;
use std::time::Duration;

use http::Method;
use http::request::Parts;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::context::PageCache;
use super::fetch::{Fetch, FetchTarget};
use super::fill::{Fill, UncacheableResponse};
use super::lock::{FillResult, ReadLock};
use super::memory::LookupResult;
use super::request::CacheRequest;
use super::status::{CacheResponse, CacheSource};
use crate::clock::get_unix_millis;
use crate::upstream::{UpstreamError, UpstreamRequest};

/// How long a request waits for another request's fill, which may be a long poll.
const CACHE_LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// One request on a route with a cache.
pub struct CacheLookup<'a> {
    pub cache: &'a Rc<PageCache>,
    pub request: Rc<CacheRequest>,
    pub target: FetchTarget<'a>,
}

/// `build_fill_request` turns an anonymous head into the upstream request, if this request starts a fill.
pub async fn find_page(
    lookup: &CacheLookup<'_>,
    mut build_fill_request: impl FnMut(Parts) -> Option<UpstreamRequest>,
) -> Result<CacheResponse, UpstreamError> {
    let request = &lookup.request;
    let (cached, now) = (lookup.cache.memory.lookup_page(request), get_unix_millis());
    Ok(match cached.page.clone() {
        Some(page) if !request.may_receive_page(&page) => CacheResponse::miss(CacheSource::Upstream),
        Some(page) if request.accepts_as_fresh(&page, now) => CacheResponse::hit(page, now),
        Some(page) if now < page.meta.stale_while_revalidate_until && !request.has_freshness_directive() => {
            join_or_start_fill(lookup, cached, true, &mut build_fill_request);
            CacheResponse::hit(page, now)
        }
        _ if request.head.method == Method::HEAD || cached.is_uncacheable(request, now) => {
            CacheResponse::miss(CacheSource::Upstream)
        }
        _ => Box::pin(wait_for_fill(lookup, cached, build_fill_request)).await?,
    })
}

/// Starts a fill in the background, after a request with a session got a response that looks public.
pub fn prefetch_page(
    lookup: &CacheLookup<'_>,
    build_fill_request: impl FnOnce(Parts) -> Option<UpstreamRequest>,
) {
    let cached = lookup.cache.memory.lookup_page(&lookup.request);
    if cached.page.is_none() && !cached.is_uncacheable(&lookup.request, get_unix_millis()) {
        join_or_start_fill(lookup, cached, true, build_fill_request);
    }
}

async fn wait_for_fill(
    lookup: &CacheLookup<'_>,
    mut cached: LookupResult,
    mut build_fill_request: impl FnMut(Parts) -> Option<UpstreamRequest>,
) -> Result<CacheResponse, UpstreamError> {
    let (request, forward_reason) = (&lookup.request, cached.get_forward_reason(get_unix_millis()));
    let is_likely_cacheable = lookup.target.route_cache.same_for_everyone;
    // A fill for another variant, or one that did not fetch, needs a second iteration.
    for _ in 0..2 {
        let (mut lock, uncacheable_receiver) =
            join_or_start_fill(lookup, cached.clone(), is_likely_cacheable, &mut build_fill_request);
        let lock_timeout = if uncacheable_receiver.is_some() { Duration::MAX } else { CACHE_LOCK_TIMEOUT };
        let result = timeout(lock_timeout, lock.wait_for_result()).await.ok().flatten();
        let now = get_unix_millis();
        if let Some(page) = result.as_ref().and_then(FillResult::get_page) {
            if !request.may_receive_page(page) {
                break;
            } else if !request.matches_variant(page) {
                cached.vary = page.meta.vary.clone();
                continue;
            }
        }
        match result {
            Some(FillResult::Fetched { page, status, is_stored }) => {
                return Ok(CacheResponse::fetched(
                    page,
                    forward_reason,
                    status,
                    uncacheable_receiver.map(|_| is_stored),
                ));
            }
            Some(FillResult::Loaded(page)) if request.accepts_as_fresh(&page, now) => {
                return Ok(CacheResponse::hit(page, now));
            }
            Some(FillResult::Loaded(_)) => {}
            Some(FillResult::NotFetched) if request.is_anonymous() && !request.has_range() => {}
            Some(FillResult::Failed(Some(page))) if request.accepts_stale_on_error(&page, now) => {
                return Ok(CacheResponse::stale_on_error(page, now));
            }
            // The fetch was anonymous, so only an anonymous request can use its response.
            _ => {
                match uncacheable_receiver
                    .filter(|_| request.is_anonymous())
                    .and_then(|mut fill| fill.try_recv().ok())
                {
                    Some(response) => {
                        return Ok(CacheResponse::miss(CacheSource::Uncacheable(response?.into())));
                    }
                    None => break,
                }
            }
        }
    }
    Ok(CacheResponse::miss(CacheSource::Upstream))
}

/// The request that starts the fill also gets a receiver for a response that turns out to be uncacheable.
fn join_or_start_fill(
    lookup: &CacheLookup<'_>,
    cached: LookupResult,
    is_likely_cacheable: bool,
    build_fill_request: impl FnOnce(Parts) -> Option<UpstreamRequest>,
) -> (ReadLock, Option<oneshot::Receiver<UncacheableResponse>>) {
    let CacheLookup { cache, request, target } = lookup;
    let key = (request.page_name.clone(), request.compute_variant_key(&cached.vary));
    // A browser's reload must not get the page of a fill that has already finished.
    let (lock, permit) = cache.memory.locks.acquire_cache_lock(key, !request.has_freshness_directive());
    let uncacheable_receiver = permit.and_then(|permit| {
        let fetch = Fetch::new(cache, target, build_fill_request(request.build_anonymous_head())?);
        let (sender, receiver) = oneshot::channel();
        let fill = Fill { fetch, request: request.clone(), cached, permit, is_likely_cacheable };
        tokio::task::spawn_local(fill.run_fill(sender));
        Some(receiver)
    });
    (lock, uncacheable_receiver)
}
