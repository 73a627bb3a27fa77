//! Answers a request for one byte range from a complete page, by RFC 9110 section 14.

use std::ops::Range;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header};

use crate::http_headers::{has_item, set_header};

/// Turns a complete 200 into a 206 or a 416. A `Range` that does not apply leaves it complete.
pub fn apply_range(request: &HeaderMap, response: &mut Response<Bytes>) {
    let size = response.body().len();
    let Some(range) = parse_range(request, size) else { return };
    if has_item(response.headers(), header::ACCEPT_RANGES, "none")
        || !is_if_range_met(request, response.headers())
    {
        return;
    }
    let content_range = if range.is_empty() {
        // Without the page's lifetime, no downstream cache stores the error.
        *response = Response::default();
        *response.status_mut() = StatusCode::RANGE_NOT_SATISFIABLE;
        format!("bytes */{size}")
    } else {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        *response.body_mut() = response.body().slice(range.clone());
        format!("bytes {}-{}/{size}", range.start, range.end - 1)
    };
    response.headers_mut().insert(header::CONTENT_LENGTH, range.len().into());
    set_header(response.headers_mut(), header::CONTENT_RANGE, content_range);
}

/// The range within `size` bytes, empty if it is unsatisfiable. `None` for several, or a malformed one.
fn parse_range(request: &HeaderMap, size: usize) -> Option<Range<usize>> {
    let mut lines = request.get_all(header::RANGE).iter();
    let (line, None) = (lines.next()?, lines.next()) else { return None };
    let (unit, range) = line.to_str().ok()?.split_once('=')?;
    if size == 0 || !unit.eq_ignore_ascii_case("bytes") {
        return None;
    }
    let parse_offset = |digits: &str| digits.parse::<usize>().ok().filter(|_| !digits.starts_with('+'));
    match range.split_once('-')? {
        ("", suffix) => Some(size.saturating_sub(parse_offset(suffix)?)..size),
        (first, "") => Some(parse_offset(first)?..size),
        (first, last) => {
            let (first, last) = (parse_offset(first)?, parse_offset(last)?);
            (first <= last).then_some(first..last.saturating_add(1).min(size))
        }
    }
}

/// `If-Range` needs an exact match with a strong `ETag`, or with `Last-Modified`.
fn is_if_range_met(request: &HeaderMap, page_headers: &HeaderMap) -> bool {
    request.get(header::IF_RANGE).is_none_or(|condition| {
        !condition.as_bytes().starts_with(b"W/")
            && [header::ETAG, header::LAST_MODIFIED]
                .iter()
                .any(|name| page_headers.get(name) == Some(condition))
    })
}
