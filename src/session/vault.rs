//! The cookie vault: an app's cookies, kept in the session under the rules of RFC 6265.

mod date;
mod response;
mod settings;
mod stored;

pub use self::response::{record_cookies, set_vault_full_error};
pub use self::settings::{UserCookie, VaultSettings, normalize_credential, parse_cookie_name};
use self::stored::list_cookies;
pub use self::stored::{METADATA_PREFIX, RequestScope, StoredCookie};
pub use super::limits::{MAX_COOKIES, MAX_VAULT_COOKIE_SIZE};
use super::{Metadata, Session};

pub fn has_cookie(session: &Session, name: &str) -> bool {
    session
        .list_metadata(&format!("{METADATA_PREFIX}{name};"))
        .any(|(_, json)| StoredCookie::from_json(json).is_some())
}

/// The `name=value` pairs that a browser would send with the request, in the same order.
pub fn list_request_cookies(metadata: &Metadata, scope: &RequestScope) -> Vec<Vec<u8>> {
    let cookies = list_cookies(metadata, scope.now).map(|(_, cookie)| cookie);
    let mut cookies: Vec<StoredCookie> = cookies.filter(|cookie| cookie.matches_request(scope)).collect();
    cookies.sort_by_key(|cookie| (std::cmp::Reverse(cookie.path.len()), cookie.created));
    cookies.iter().map(StoredCookie::to_pair).collect()
}
