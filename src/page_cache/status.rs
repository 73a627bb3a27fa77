//! The result of a lookup: the response's source, its `Cache-Status` header and its metric label.

use std::sync::Arc;

use http::{HeaderName, HeaderValue, Method, Response, StatusCode};

use super::page::Page;
use crate::clock::Millis;
use crate::telemetry::CacheResult;
use crate::upstream::ResponseBody;

pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
const HIT: HeaderValue = HeaderValue::from_static("sessiongate; hit");

pub struct CacheResponse {
    pub source: CacheSource,
    pub result: CacheResult,
    pub status_header: HeaderValue,
}

pub enum CacheSource {
    Page(Arc<Page>),
    /// The backend's response to this request's own fetch, which no other request may receive.
    Uncacheable(Box<Response<Box<ResponseBody>>>),
    /// The client's own request must be sent upstream.
    Upstream,
}

impl CacheResponse {
    pub fn hit(page: Arc<Page>, now: Millis) -> Self {
        if now < page.meta.fresh_until {
            return Self { source: CacheSource::Page(page), result: CacheResult::Hit, status_header: HIT };
        }
        Self::new(&format!("hit; ttl={}", page.get_ttl(now)), CacheResult::Stale, CacheSource::Page(page))
    }

    pub fn stale_on_error(page: Arc<Page>, now: Millis) -> Self {
        let parameters = format!("fwd=stale; ttl={}; detail=error", page.get_ttl(now));
        Self::new(&parameters, CacheResult::Stale, CacheSource::Page(page))
    }

    /// `is_stored` is `None` if another request fetched it.
    pub fn fetched(page: Arc<Page>, reason: &str, status: StatusCode, is_stored: Option<bool>) -> Self {
        let (detail, result) = match is_stored {
            None => ("; collapsed", CacheResult::Collapsed),
            Some(true) => ("; stored", CacheResult::Miss),
            Some(false) => ("", CacheResult::Miss),
        };
        Self::new(
            &format!("fwd={reason}; fwd-status={}{detail}", status.as_u16()),
            result,
            CacheSource::Page(page),
        )
    }

    pub fn miss(source: CacheSource) -> Self {
        Self::new("fwd=miss", CacheResult::Miss, source)
    }

    pub fn bypass(method: &Method) -> Self {
        let parameters =
            if matches!(*method, Method::GET | Method::HEAD) { "fwd=bypass" } else { "fwd=method" };
        Self::new(parameters, CacheResult::Bypass, CacheSource::Upstream)
    }

    fn new(parameters: &str, result: CacheResult, source: CacheSource) -> Self {
        let status_header =
            ["sessiongate; ", parameters].concat().try_into().expect("the parameters are ASCII");
        Self { source, result, status_header }
    }
}
