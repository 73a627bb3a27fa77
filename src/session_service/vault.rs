//! Adds the vault's cookies to a request, and moves a response's cookies into the vault.

use http::header::{COOKIE, SET_COOKIE};
use http::request::Parts;
use http::{HeaderMap, StatusCode};

use super::cutover::Cutover;
use super::{RequestSession, SessionState};
use crate::clock::get_unix_millis;
use crate::config::Realm;
use crate::http_headers::{get_host_name, is_subrequest, list_cookie_pairs, set_header, take_set_cookies};
use crate::session::vault::{self, RequestScope, StoredCookie, VaultSettings};
use crate::session::{Changes, Metadata, takeover};

/// The vault state that a request passes to its response.
pub struct VaultContext {
    scope: RequestScope,
    cutover: Cutover,
    is_form_submission: bool,
    pub has_injected_cookies: bool,
}

impl VaultContext {
    /// Replaces the client's own copies in `Cookie` with the vault's cookies.
    pub fn inject_vault_cookies(
        head: &mut Parts,
        settings: &VaultSettings,
        session: &RequestSession<'_>,
        is_https: bool,
    ) -> Self {
        let (state, cutover) = (&session.state, session.cutover.as_deref().cloned().unwrap_or_default());
        let scope = RequestScope {
            host: get_host_name(&head.headers).into(),
            path: head.uri.path().into(),
            is_https,
            now: get_unix_millis(),
        };
        let mut pairs = state
            .get_session()
            .map(|session| vault::list_request_cookies(&session.metadata, &scope))
            .unwrap_or_default();
        pairs.extend(cutover.taken_over.iter().map(|(pair, _)| pair.clone()));
        let has_injected_cookies = !pairs.is_empty();
        pairs.extend(
            list_cookie_pairs(&head.headers)
                .filter(|pair| !settings.matches_cookie(pair))
                .map(<[u8]>::to_vec),
        );
        match pairs.join(&b"; "[..]) {
            line if line.is_empty() => drop(head.headers.remove(COOKIE)),
            line => set_header(&mut head.headers, COOKIE, line),
        }
        Self {
            scope,
            cutover,
            is_form_submission: !head.method.is_safe() && !is_subrequest(&head.headers),
            has_injected_cookies,
        }
    }

    /// Moves the vault's cookies from the response into `changes`. Returns whether there were any.
    pub fn extract_vault_cookies(
        &self,
        status: StatusCode,
        headers: &mut HeaderMap,
        realm: &Realm,
        state: &SessionState,
        changes: &mut Changes,
    ) -> bool {
        let lines = take_set_cookies(headers, |line| realm.vault.matches_cookie(line));
        let mut cookies: Vec<_> =
            lines.iter().filter_map(|line| StoredCookie::parse(line.as_bytes(), &self.scope)).collect();
        if lines.iter().any(|line| line.len() > vault::MAX_VAULT_COOKIE_SIZE) {
            vault::set_vault_full_error(changes);
        }
        if matches!(state, SessionState::Active(_))
            || matches!(state, SessionState::Absent(absent) if !absent.may_have_unsent_cookie)
        {
            self.delete_copies(headers, &cookies, changes.destroy);
            self.take_over_copies(&mut cookies, changes);
        }
        if !cookies.is_empty() {
            let empty = Metadata::new();
            let stored =
                state.get_session().filter(|_| !changes.destroy).map_or(&empty, |session| &session.metadata);
            vault::record_cookies(&realm.vault, cookies, stored, self.scope.now, &realm.policy, changes);
        }
        // An app that received no cookies may set a guest's, which must not replace the rotated token.
        let may_be_login =
            changes.reported_user.is_some() || (self.is_form_submission && status < StatusCode::BAD_REQUEST);
        if matches!(state, SessionState::Rotated { .. }) && !may_be_login {
            changes.vault.is_login = false;
        }
        !lines.is_empty() || !self.cutover.copy_names.is_empty()
    }

    fn take_over_copies(&self, cookies: &mut Vec<StoredCookie>, changes: &mut Changes) {
        for (pair, digest) in &self.cutover.taken_over {
            let name = vault::parse_cookie_name(pair);
            if !changes.destroy && !cookies.iter().any(|cookie| cookie.name == name) {
                cookies.extend(StoredCookie::from_browser_cookie(pair, &self.scope));
            }
            match cookies.iter_mut().rfind(|cookie| cookie.name == name && cookie.is_live(self.scope.now)) {
                Some(cookie) if !changes.logs_out() => {
                    cookie.takeover_digest = digest.clone();
                    changes.metadata.extend(digest.as_deref().map(takeover::build_metadata_entry));
                }
                _ => changes.vault.revoked_digests.extend(digest.clone()),
            }
        }
    }

    /// Only the browser knows when its copy expires, so the copy stays until the backend sets that cookie.
    fn delete_copies(&self, headers: &mut HeaderMap, set_cookies: &[StoredCookie], is_destroyed: bool) {
        let secure = if self.scope.is_https { "; Secure" } else { "" };
        for name in &self.cutover.copy_names {
            let mut scopes: Vec<_> = set_cookies
                .iter()
                .filter(|cookie| cookie.name == *name)
                .map(StoredCookie::format_scope)
                .collect();
            if is_destroyed || !scopes.is_empty() || self.cutover.refused_names.contains(name) {
                scopes.push("Path=/".into());
            }
            scopes.dedup();
            let removals = scopes.iter().map(|scope| format!("{name}=; {scope}; Max-Age=0{secure}"));
            removals
                .filter_map(|line| line.try_into().ok())
                .for_each(|line| _ = headers.append(SET_COOKIE, line));
        }
    }
}
