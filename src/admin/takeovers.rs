//! `/v1/session/takeovers`.

use http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;

use super::auth::HandleAuth;
use super::input::JsonBody;
use super::problem::{ApiResult, Problem};
use super::sessions::apply_changes;
use crate::session::takeover::{self, MAX_PER_SESSION};
use crate::session::{Changes, Metadata, is_valid_user};
use crate::session_service::revoke::revoke_credentials;
use crate::store::ServerStore;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Takeover {
    /// Identifies the old credential. The store gets only a hash of it.
    fingerprint: String,
    /// The user whom the old credential logs in. The session is then listed under that user.
    user: Option<String>,
}

/// Record that the handle's session takes over a credential from before the proxy
#[utoipa::path(post, path = "/v1/session/takeovers", request_body = Takeover, responses((status = 204),
    (status = 410, description = "The credential was revoked, or the realm's takeover period is over",
        body = Problem, content_type = "application/problem+json")))]
pub async fn record_takeover(
    auth: HandleAuth,
    JsonBody(Takeover { fingerprint, user }): JsonBody<Takeover>,
) -> ApiResult<StatusCode> {
    let entry = auth.authorize_session()?;
    if fingerprint.is_empty() || user.as_ref().is_some_and(|user| !is_valid_user(user)) {
        return Err(Problem::bad_request(
            "fingerprint must not be empty, and user is null or 1 to 512 bytes",
        ));
    }
    let mut digests = vec![takeover::hash_credential(&entry.realm.name, &fingerprint)];
    let recorded = takeover::list_digests(&entry.session);
    if recorded.len() >= MAX_PER_SESSION && !recorded.contains(&digests[0]) {
        let detail = format!("a session may take over {MAX_PER_SESSION} credentials");
        return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail));
    }
    digests.extend(user.iter().flat_map(|user| takeover::list_user_digests(&entry.realm.name, user)));
    let check_digests = async || {
        let detail = "the credential was revoked, or the realm's takeover period (max_remember) is over";
        let is_allowed = auth.store.check_takeovers(&entry.realm, &digests).await?.allows_digests(&digests);
        is_allowed.then_some(StatusCode::NO_CONTENT).ok_or_else(|| Problem::new(StatusCode::GONE, detail))
    };
    check_digests().await?;
    let report = user.map(Some);
    let changes = Changes {
        reported_user: report,
        metadata: Metadata::from([takeover::build_metadata_entry(&digests[0])]),
        ..Changes::default()
    };
    apply_changes(&auth.store, &auth.config, entry, changes).await?.ok_or_else(Problem::invalid_handle)?;
    // A revocation of the user since the first check may not have found this session.
    check_digests().await
}

/// Revoke the credentials that the handle's session took over
#[utoipa::path(delete, path = "/v1/session/takeovers", responses((status = 204)))]
pub async fn revoke_takeovers(auth: HandleAuth) -> ApiResult<StatusCode> {
    let entry = auth.authorize_session()?;
    revoke_credentials(&auth.store, &entry.realm, &takeover::list_digests(&entry.session)).await?;
    Ok(StatusCode::NO_CONTENT)
}
