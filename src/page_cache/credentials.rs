//! Detects the request headers and cookies that can identify a client.

use http::{HeaderMap, HeaderName, header};

use crate::config::{Config, Route, RouteCacheSettings};
use crate::session::cookie;
use crate::session::headers::{equals_folded, has_credential_keyword, starts_with_folded};

pub fn has_credential(
    headers: &HeaderMap,
    config: &Config,
    route: &Route,
    route_cache: &RouteCacheSettings,
) -> bool {
    let is_ignored = |pair: &[u8]| {
        let matches_pattern = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => pair.starts_with(prefix.as_bytes()),
            None => cookie::get_pair_value(pair, pattern).is_some(),
        };
        config.is_session_cookie(pair) || route_cache.ignore_cookies.iter().any(matches_pattern)
    };
    headers.iter().any(|(name, value)| match *name {
        header::COOKIE => !cookie::split_pairs(value.as_bytes()).all(is_ignored),
        // A header that the proxy removes or replaces cannot identify the client.
        _ => {
            is_credential_header(name)
                && !config.route_table.injects_header(name.as_str())
                && !route.configures_header(name.as_str())
        }
    })
}

pub fn is_credential_header(name: &HeaderName) -> bool {
    match *name {
        // Common names skip the keyword search.
        header::HOST
        | header::ACCEPT
        | header::ACCEPT_ENCODING
        | header::ACCEPT_LANGUAGE
        | header::REFERER
        | header::UPGRADE_INSECURE_REQUESTS => false,
        _ if equals_folded(name.as_str(), header::USER_AGENT.as_str()) => false,
        _ if ["sec-fetch-", "sec-ch-"].iter().any(|prefix| starts_with_folded(name.as_str(), prefix)) => {
            false
        }
        _ => has_credential_keyword(name.as_str()),
    }
}
