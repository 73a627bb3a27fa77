//! Whether a response is cacheable, and for how long, by RFC 9111 and RFC 5861.

use std::time::UNIX_EPOCH;

use http::{HeaderMap, HeaderName, StatusCode, header};
use serde::{Deserialize, Serialize};

use super::credentials::is_credential_header;
use super::directives::{Directives, parse_seconds};
use crate::clock::{Millis, get_unix_millis};
use crate::config::{RouteCacheSettings, RouteTable};
use crate::http_headers::{X_REQUEST_ID, find_directive, has_item, is_client_address_header, list_items};
use crate::session::Policy;
use crate::session::headers::{equals_folded, is_in_session_namespace};

/// How long a stale page is kept for its validator.
const REVALIDATION_RETENTION: Millis = 600_000;
/// A stored gateway error relieves a failing backend, and must not outlast its recovery by much.
const MAX_GATEWAY_ERROR_SECONDS: u64 = 10;

/// The times are wall-clock milliseconds. The serde names are part of the stored record.
#[derive(Clone, Serialize, Deserialize)]
pub struct CacheMeta {
    /// When its age was 0. A backend's `Age` can put that before 1970.
    #[serde(rename = "born")]
    pub created_at: i64,
    pub fresh_until: Millis,
    #[serde(rename = "revalidating_until")]
    pub stale_while_revalidate_until: Millis,
    #[serde(rename = "failing_until")]
    pub stale_if_error_until: Millis,
    #[serde(rename = "kept_until")]
    pub retained_until: Millis,
    /// Excludes the headers that an anonymous request never has.
    pub vary: Vec<String>,
    /// `Vary` names a cookie, a credential or a session header.
    #[serde(rename = "varies_on_person")]
    pub varies_on_credential: bool,
    /// `Vary` names a session header.
    pub varies_on_session: bool,
}

/// In milliseconds, as of the response's arrival.
struct Freshness {
    directives: Directives,
    age: Millis,
    ttl: Millis,
}

impl CacheMeta {
    /// `None` unless a shared cache may store it, and it sets no cookie and changes no session.
    pub fn from_response(
        status: StatusCode,
        headers: &HeaderMap,
        route_cache: &RouteCacheSettings,
        route_table: &RouteTable,
        now: Millis,
    ) -> Option<Self> {
        let Freshness { directives, age, ttl } = compute_freshness(status, headers, route_cache, now)?;
        let mut vary = parse_vary(headers, route_table)?;
        // The backend chose the coding by the request, whether or not `Vary` says so.
        if is_encoded(headers) && !vary.contains(&header::ACCEPT_ENCODING) {
            vary.push(header::ACCEPT_ENCODING);
        }
        let varies_on_session = vary.iter().any(|name| route_table.injects_header(name.as_str()));
        let is_personalized = |name: &mut HeaderName| {
            *name == header::COOKIE || is_credential_header(name) || route_table.injects_header(name.as_str())
        };
        let varies_on_credential = vary.extract_if(.., is_personalized).count() > 0;
        let fresh_until = now + ttl;
        let compute_stale_until = |seconds: Option<u64>, default| match seconds {
            _ if directives.no_cache || directives.must_revalidate => fresh_until,
            Some(seconds) => fresh_until + (seconds * 1000).min(Policy::MAX_TIMEOUT),
            None if directives.s_maxage.is_some() || ttl == 0 => fresh_until,
            None => fresh_until + default,
        };
        let stale_while_revalidate_until =
            compute_stale_until(directives.stale_while_revalidate, route_cache.stale_while_revalidate);
        let stale_if_error_until = compute_stale_until(directives.stale_if_error, route_cache.stale_if_error);
        let has_validator = headers.contains_key(header::ETAG) || headers.contains_key(header::LAST_MODIFIED);
        let revalidatable_until = fresh_until + if has_validator { REVALIDATION_RETENTION } else { 0 };
        Some(Self {
            created_at: now.cast_signed() - age.cast_signed(),
            fresh_until,
            stale_while_revalidate_until,
            stale_if_error_until,
            retained_until: revalidatable_until.max(stale_while_revalidate_until).max(stale_if_error_until),
            vary: vary.iter().map(HeaderName::to_string).collect(),
            varies_on_credential,
            varies_on_session,
        })
    }

    pub fn get_age(&self, now: Millis) -> Millis {
        now.cast_signed().saturating_sub(self.created_at).max(0).cast_unsigned()
    }

    /// Whether a fresh page is fresh enough for a request's own directives. A malformed one is not met.
    pub fn satisfies_request(&self, request: &HeaderMap, now: Millis) -> bool {
        let is_met = |name, is_enough: &dyn Fn(Millis) -> bool| {
            find_directive(request, name)
                .is_none_or(|seconds| parse_seconds(seconds).is_some_and(|seconds| is_enough(seconds * 1000)))
        };
        !has_no_cache(request)
            && is_met("max-age", &|max_age| self.get_age(now) < max_age)
            && is_met("min-fresh", &|min_fresh| now + min_fresh <= self.fresh_until)
    }
}

pub fn forbids_storing(headers: &HeaderMap) -> bool {
    find_directive(headers, "no-store").is_some()
}

/// Whether `request` has a directive that [`CacheMeta::satisfies_request`] evaluates.
pub fn has_freshness_directive(request: &HeaderMap) -> bool {
    has_no_cache(request)
        || ["max-age", "min-fresh"].iter().any(|name| find_directive(request, name).is_some())
}

fn has_no_cache(headers: &HeaderMap) -> bool {
    find_directive(headers, "no-cache").is_some() || has_item(headers, header::PRAGMA, "no-cache")
}

pub fn is_encoded(headers: &HeaderMap) -> bool {
    list_items(headers, header::CONTENT_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
}

/// Estimates whether an anonymous request for the same page could be stored.
pub fn is_likely_cacheable(
    status: StatusCode,
    headers: &HeaderMap,
    route_cache: &RouteCacheSettings,
) -> bool {
    compute_freshness(status, headers, route_cache, get_unix_millis())
        .is_some_and(|freshness| freshness.ttl > 0 || freshness.directives.stale_while_revalidate > Some(0))
}

/// `None` if the response must not be stored. A lifetime is never guessed.
fn compute_freshness(
    status: StatusCode,
    headers: &HeaderMap,
    route_cache: &RouteCacheSettings,
    now: Millis,
) -> Option<Freshness> {
    let is_personalized = |name: &HeaderName| {
        equals_folded(name.as_str(), header::SET_COOKIE.as_str()) || is_in_session_namespace(name)
    };
    if !is_storable_status(status) || headers.keys().any(is_personalized) {
        return None;
    }
    let mut directives = Directives::parse(status, headers, now / 1000)?;
    directives.no_cache |= has_no_cache(headers);
    if is_gateway_error(status) {
        directives.must_revalidate = true;
        directives.max_lifetime =
            Some(directives.max_lifetime.unwrap_or(u64::MAX).min(MAX_GATEWAY_ERROR_SECONDS));
    }
    let date = parse_date(headers, header::DATE);
    // `Date` drops the fraction of its second.
    let apparent_age = date.map(|date| (now.saturating_sub(date) / 1000).saturating_sub(1));
    let reported_age = list_items(headers, header::AGE).next().and_then(parse_seconds);
    let age = reported_age.max(apparent_age).unwrap_or(0) * 1000;
    let has_default_lifetime = matches!(status.as_u16(), 200 | 203 | 204 | 301 | 308 | 404 | 410);
    let ttl = match directives.get_lifetime() {
        Some(seconds) => (seconds * 1000).saturating_sub(age),
        None if headers.contains_key(header::EXPIRES) => {
            parse_date(headers, header::EXPIRES)?.saturating_sub(date.unwrap_or(now) + age)
        }
        None if has_default_lifetime && !headers.contains_key(header::PRAGMA) => route_cache.lifetime,
        None => 0,
    };
    let max_ttl = match directives.max_lifetime {
        _ if directives.no_cache => 0,
        Some(seconds) => seconds.saturating_mul(1000).saturating_sub(age),
        None => Millis::MAX,
    };
    Some(Freshness { directives, age, ttl: ttl.min(max_ttl).min(Policy::MAX_TIMEOUT) })
}

/// One client's malformed request can cause any other error, and would then replace the page for
/// everyone. A 206 or a 226 is not a complete page.
fn is_storable_status(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200..=205 | 207..=225 | 227..=303 | 307 | 308 | 404 | 405 | 410 | 414 | 501)
        || is_gateway_error(status)
}

pub fn is_gateway_error(status: StatusCode) -> bool {
    matches!(status.as_u16(), 502..=504)
}

/// `None` unless `name` has exactly one HTTP date. RFC 9111 asks a cache to ignore its letter case.
pub fn parse_date(headers: &HeaderMap, name: HeaderName) -> Option<Millis> {
    let mut lines = headers.get_all(name).iter();
    let (line, None) = (lines.next()?, lines.next()) else { return None };
    let mut is_in_word = false;
    let to_title_case =
        |character: char| match std::mem::replace(&mut is_in_word, character.is_ascii_alphabetic()) {
            true => character.to_ascii_lowercase(),
            false => character.to_ascii_uppercase(),
        };
    let text: String = line.to_str().ok()?.chars().map(to_title_case).collect();
    let date = httpdate::parse_http_date(&text.replace("Gmt", "GMT")).ok()?;
    Some(date.duration_since(UNIX_EPOCH).ok()?.as_secs() * 1000)
}

/// `None` if it varies on everything, or on the client's address or request id.
fn parse_vary(headers: &HeaderMap, route_table: &RouteTable) -> Option<Vec<HeaderName>> {
    let is_matchable = |name: &HeaderName| {
        !(name == "*"
            || equals_folded(name.as_str(), X_REQUEST_ID.as_str())
            || is_client_address_header(name.as_str())
            || route_table.maps_client_ip(name.as_str()))
    };
    list_items(headers, header::VARY)
        .map(|name| HeaderName::from_bytes(name).ok().filter(is_matchable))
        .collect()
}
