//! Extends a session's expiry for a request that commits no changes, or has not committed yet.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::RequestSession;
use super::state::ActiveSession;
use crate::config::Realm;
use crate::session::{Activity, Credential, Update};
use crate::store::{DatabaseStore, SessionStore, log_best_effort_error};

/// How long before the session's expiry a request in flight extends it.
const EXTENSION_MARGIN: Duration = Duration::from_secs(1);

/// The response does not wait for the touch, so a store that blocks writes delays no read. The task
/// holds a clone of `shutdown_guard` until it ends.
pub fn spawn_touch_if_due(
    session: &RequestSession<'_>,
    realm: &Arc<Realm>,
    shutdown_guard: &(impl Clone + 'static),
) {
    let Some((store, active)) =
        session.get_database_session().filter(|(_, active)| active.is_touch_due(realm))
    else {
        return;
    };
    tracing::debug!("touching the session in the background");
    let can_defer = !active.session.remembered && active.extended_until.get().is_none();
    if can_defer
        && store.backend.as_redis().is_some_and(|redis| redis.defer_touch(realm, active.credential.id))
    {
        return;
    }
    let (store, realm, shutdown_guard) = (store.clone(), realm.clone(), shutdown_guard.clone());
    let (credential, update) = (active.credential, Update::touch_without_cookie(active.session.remembered));
    tokio::task::spawn_local(async move {
        try_update_session(&store, &realm, credential, &update).await;
        drop(shutdown_guard);
    });
}

/// Only the response says whether the request counts as activity. Until then, the session must not
/// expire earlier than it would if the request does count.
pub async fn extend_expiry_in_flight(
    store: &DatabaseStore,
    realm: &Realm,
    active: &ActiveSession,
    started_at: Instant,
) {
    let expiry = active.session.compute_expiry(&realm.policy).min(active.session.times.expires_at);
    let min_expiry = active.session.get_min_expiry(active.received_at, &realm.policy);
    if min_expiry > expiry {
        let remaining = Duration::from_millis(expiry.saturating_sub(active.received_at));
        sleep_until(started_at + remaining.saturating_sub(EXTENSION_MARGIN)).await;
        active.extended_until.set(Some(min_expiry));
        Box::pin(try_update_session(
            store,
            realm,
            active.credential,
            &Update::from_activity(Activity::ExtendUntil(min_expiry)),
        ))
        .await;
    }
}

/// For an update that the backend did not request. A failure is logged, and never reaches the client.
pub async fn try_update_session(
    store: &DatabaseStore,
    realm: &Realm,
    credential: Credential,
    update: &Update,
) {
    let _ = store.update_session(realm, credential, update).await.inspect_err(log_best_effort_error);
}
