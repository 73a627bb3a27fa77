//! The extractors that authenticate a request. A loopback address is not a credential.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use http::request::Parts;
use http::{StatusCode, header};
use sha2::{Digest, Sha256};

use super::problem::{ApiResult, Problem};
use super::state::AdminState;
use crate::config::Config;
use crate::session::cipher::Key;
use crate::session::handle::Handle;
use crate::session::{MissReason, SUCCESSOR_KEY, SessionId};
use crate::session_service::query::{SessionEntry, load_entry};
use crate::store::{DatabaseStore, SessionStore};

/// Requires the admin token.
pub struct AdminAuth;

/// Requires the admin token, and a store with server-side sessions.
pub struct AdminSessions {
    pub store: Arc<DatabaseStore>,
    pub config: Arc<Config>,
}

/// Requires a handle that a proxy issued for a live session.
pub struct HandleAuth {
    pub store: Arc<DatabaseStore>,
    pub config: Arc<Config>,
    pub blob_key: Key,
    entry: SessionEntry,
    /// Whether its token is the session's current one, or was rotated within the grace period.
    is_token_accepted: bool,
    /// The login that replaced its session inherited the blobs, and the handle opens only those.
    has_only_blobs: bool,
}

impl FromRequestParts<Arc<AdminState>> for AdminAuth {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, admin: &Arc<AdminState>) -> ApiResult<Self> {
        let config = admin.get_config();
        // Comparing digests keeps the comparison time independent of the token.
        match (config.admin_token.as_ref().or(admin.generated_token.as_ref()), get_bearer_token(head)) {
            (Some(expected), Some(actual)) if Sha256::digest(expected.trim()) == Sha256::digest(actual) => {
                Ok(Self)
            }
            _ => Err(Problem::new(StatusCode::UNAUTHORIZED, "send the admin token as Authorization: Bearer")),
        }
    }
}

impl FromRequestParts<Arc<AdminState>> for AdminSessions {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, admin: &Arc<AdminState>) -> ApiResult<Self> {
        AdminAuth::from_request_parts(head, admin).await?;
        let store = admin.require_database("sessions on the server")?.clone();
        Ok(Self { store, config: admin.get_config() })
    }
}

impl FromRequestParts<Arc<AdminState>> for HandleAuth {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, admin: &Arc<AdminState>) -> ApiResult<Self> {
        let handle = get_bearer_token(head).and_then(Handle::parse).ok_or_else(Problem::invalid_handle)?;
        let store = admin.store.as_database().ok_or_else(Problem::invalid_handle)?.clone();
        let config = admin.get_config();
        let realm = config.get_realm_or_default(handle.realm);
        let loaded = store.load_session(&realm, handle.id).await?.ok_or_else(Problem::invalid_handle)?;
        let validation = loaded.session.validate_secret(handle.to_credential().hash, loaded.now);
        let is_token_accepted = matches!(validation, Ok(()) | Err(MissReason::Rotated));
        let successor = SessionId::parse(loaded.session.get_metadata(SUCCESSOR_KEY).as_bytes());
        let entry = match successor {
            Some(id) => load_entry(&store, &realm, id).await?,
            None => SessionEntry::from_loaded(&realm, handle.id, loaded),
        };
        let entry =
            entry.filter(|entry| handle.is_authentic(&entry.session)).ok_or_else(Problem::invalid_handle)?;
        Ok(Self {
            store,
            config,
            blob_key: handle.blob_key,
            entry,
            is_token_accepted,
            has_only_blobs: successor.is_some(),
        })
    }
}

impl HandleAuth {
    pub fn authorize_session(&self) -> ApiResult<&SessionEntry> {
        (self.is_token_accepted && !self.has_only_blobs)
            .then_some(&self.entry)
            .ok_or_else(Problem::invalid_handle)
    }

    /// A caller that still holds a lock is a request in flight, however long ago the token was rotated.
    pub fn authorize_blobs(&self, has_lock_token: bool) -> ApiResult<&SessionEntry> {
        (self.is_token_accepted || has_lock_token).then_some(&self.entry).ok_or_else(Problem::invalid_handle)
    }
}

fn get_bearer_token(head: &Parts) -> Option<&str> {
    let (scheme, token) =
        str::from_utf8(head.headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}
