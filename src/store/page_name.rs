//! A page's name in the store, which must not reveal a secret in its URL.

use sha2::{Digest, Sha256};

use crate::session::headers::{fold_name, has_credential_keyword};

/// Precedes the hash that replaces a query. No request target contains `#`.
pub(super) const HASHED_QUERY_MARKER: &str = "?#";
/// A longer parameter name or value could be a random token.
const MAX_PLAIN_PARAMETER_SIZE: usize = 15;
/// Besides the keywords that also mark a header as a credential.
const SECRET_PARAMETER_KEYWORDS: [&str; 11] =
    ["code", "hash", "nonce", "otp", "pass", "pin", "pwd", "sid", "sig", "state", "ticket"];

/// Both schemes have the same name for a page, so that a purge matches both.
/// A query that may hold a secret is replaced by its hash.
pub fn build_page_name(host: &str, target: &str) -> String {
    let host = [":80", ":443"].iter().find_map(|port| host.strip_suffix(port)).unwrap_or(host);
    let host = host.trim_end_matches('.');
    let mut name = match target.split_once('?') {
        Some((path, query)) if may_hold_secret(query) => {
            [host, path, HASHED_QUERY_MARKER, &hex::encode(Sha256::digest(query))].concat()
        }
        _ => [host, target].concat(),
    };
    name[..host.len()].make_ascii_lowercase();
    name
}

/// If it holds for a query, it holds for every query that starts with it. Prefix purges rely on that.
fn may_hold_secret(query: &str) -> bool {
    query.split(['&', ';']).any(|parameter| {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        if name.len().max(value.len()) > MAX_PLAIN_PARAMETER_SIZE || name.contains('%') {
            return true;
        }
        let name = fold_name(name);
        has_credential_keyword(&name)
            || SECRET_PARAMETER_KEYWORDS.iter().any(|keyword| name.contains(keyword))
    })
}

/// One of 65,536 groups of names. It identifies a page to invalidate, and is too short to confirm a
/// guess at its URL.
pub fn compute_bucket(name: &str) -> u16 {
    let digest = Sha256::digest(name);
    u16::from_be_bytes([digest[0], digest[1]])
}
