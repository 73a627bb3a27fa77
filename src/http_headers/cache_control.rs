//! Splits `Cache-Control` into its directives.

use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderName};

use crate::session::headers::ends_with_folded;

/// Caches that honour these headers ignore `Cache-Control` in the same response.
pub fn overrides_cache_control(name: &HeaderName) -> bool {
    ["surrogate-control", "x-accel-expires", "edge-control", "-cache-control"]
        .iter()
        .any(|suffix| ends_with_folded(name.as_str(), suffix))
}

pub fn list_directives(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers.get_all(CACHE_CONTROL).into_iter().flat_map(|line| split_directives(line.as_bytes()))
}

/// A comma within quotes, as in `private="a, b"`, does not end a directive.
pub fn split_directives(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let directives = line.split(move |&byte| {
        is_quoted ^= byte == b'"';
        byte == b',' && !is_quoted
    });
    directives.map(<[u8]>::trim_ascii).filter(|directive| !directive.is_empty())
}

pub fn is_directive_named(directive: &[u8], name: &str) -> bool {
    let actual_name = directive.split(|&byte| byte == b'=').next().unwrap_or_default();
    actual_name.trim_ascii().eq_ignore_ascii_case(name.as_bytes())
}

/// Returns the directive's argument, which is empty if it has none.
pub fn find_directive<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    let directive = list_directives(headers).find(|directive| is_directive_named(directive, name))?;
    Some(directive.splitn(2, |&byte| byte == b'=').nth(1).unwrap_or_default().trim_ascii())
}
