//! Decides which of a browser's own copies of vaulted cookies a request may use.

use http::request::Parts;

use super::state::SessionState;
use crate::config::Realm;
use crate::http_headers::list_cookie_pairs;
use crate::session::takeover;
use crate::session::vault::{self, MAX_COOKIES};
use crate::store::{DatabaseStore, ServerStore, StoreResult};

#[derive(Clone, Default)]
pub struct Cutover {
    /// The `name=value` pairs that go into the vault, each with its digest if it may be a credential.
    pub taken_over: Vec<(Vec<u8>, Option<String>)>,
    /// The names of the copies that are revoked, or that come after the takeover period.
    pub refused_names: Vec<String>,
    pub copy_names: Vec<String>,
}

pub async fn check_cutover(
    store: &DatabaseStore,
    realm: &Realm,
    state: &SessionState,
    head: &Parts,
) -> StoreResult<Box<Cutover>> {
    if !matches!(state, SessionState::Active(_) | SessionState::Absent(_)) {
        return Ok(Box::default());
    }
    let mut copies: Vec<&[u8]> = list_cookie_pairs(&head.headers)
        .filter(|pair| realm.vault.matches_cookie(pair))
        .take(MAX_COOKIES)
        .collect();
    let mut cutover = Cutover {
        copy_names: copies.iter().map(|pair| vault::parse_cookie_name(pair)).collect(),
        ..Cutover::default()
    };
    copies.retain(|pair| {
        state.get_session().is_none_or(|session| !vault::has_cookie(session, &vault::parse_cookie_name(pair)))
    });
    if copies.is_empty() {
        return Ok(cutover.into());
    }
    let hash_user = |user: String| takeover::list_user_digests(&realm.name, &user);
    let user_digests: Vec<_> =
        copies.iter().filter_map(|pair| realm.vault.parse_leading_name(pair)).flat_map(hash_user).collect();
    let digests: Vec<_> = copies
        .iter()
        .map(|pair| takeover::hash_credential(&realm.name, &vault::normalize_credential(pair)))
        .collect();
    let status = store.check_takeovers(realm, &[&digests[..], &user_digests].concat()).await?;
    // A copy that this session took over earlier is missing from the vault only if the app deleted it.
    let earlier_digests = state.get_session().map(takeover::list_digests).unwrap_or_default();
    // A session is listed under one user, so a second one's login could not be revoked.
    let mut user = state
        .as_active()
        .and_then(|active| realm.vault.find_user(&active.session.metadata, active.received_at));
    for (pair, digest) in copies.iter().zip(digests) {
        let is_allowed = status.allows_digests(&user_digests)
            && status.allows_digests(std::slice::from_ref(&digest))
            && !earlier_digests.contains(&digest)
            && earlier_digests.len() + cutover.taken_over.len() < takeover::MAX_PER_SESSION
            && realm
                .vault
                .parse_user(pair)
                .is_none_or(|copy_user| *user.get_or_insert_with(|| copy_user.clone()) == copy_user);
        if is_allowed {
            cutover
                .taken_over
                .push((pair.to_vec(), realm.vault.is_credential(pair, &copies).then_some(digest)));
        } else {
            cutover.refused_names.push(vault::parse_cookie_name(pair));
        }
    }
    Ok(cutover.into())
}
