//! Sessions in a backend's own memory, for the local, sticky and replication strategies of `compare`.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use futures_util::future::join_all;
use http::{Method, header};
use serde::{Deserialize, Serialize};

use crate::http_client::HttpClient;
use crate::http_headers::list_cookie_values;
use crate::session::{Attributes, Changes, Policy, headers};

/// GET returns all sessions, and PUT merges a peer's updates.
pub const REPLICATION_PATH: &str = "/_sessions";
const COOKIE_NAME: &str = "shop";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LocalSession {
    pub user: Option<String>,
    pub data: String,
}

/// Sessions by ID. In an update, `None` deletes the session.
pub type SessionMap = HashMap<String, Option<LocalSession>>;

struct LocalStore {
    sessions: Mutex<SessionMap>,
    peers: Vec<HttpClient>,
}

/// Each change is replicated to `peers` before the response is sent, and the last write wins.
pub async fn add_local_sessions(shop_router: Router, peers: &[SocketAddr]) -> Router {
    let peers: Vec<_> = peers.iter().map(|address| HttpClient::new(address, None)).collect();
    let snapshots = join_all(peers.iter().map(|peer| peer.get_json::<SessionMap>(REPLICATION_PATH))).await;
    let sessions = Mutex::new(snapshots.into_iter().flatten().flatten().collect());
    let store = Arc::new(LocalStore { sessions, peers });
    let get_sessions = async |State(store): State<Arc<LocalStore>>| Json(store.lock_sessions().clone());
    let put_sessions = async |State(store): State<Arc<LocalStore>>, Json(update)| store.merge_update(update);
    let replication_router =
        Router::new().route(REPLICATION_PATH, get(get_sessions).put(put_sessions)).with_state(store.clone());
    shop_router.layer(from_fn_with_state(store, handle_session)).merge(replication_router)
}

impl LocalStore {
    fn lock_sessions(&self) -> MutexGuard<'_, SessionMap> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn merge_update(&self, update: SessionMap) {
        let mut sessions = self.lock_sessions();
        sessions.extend(update);
        sessions.retain(|_, session| session.is_some());
    }

    /// Atomic within this process, like an app's in-memory session object.
    fn apply_changes(&self, id: &str, changes: &Changes, policy: &Policy) -> Option<LocalSession> {
        let mut sessions = self.lock_sessions();
        let old = sessions.remove(id).flatten().unwrap_or_default();
        let data = Attributes::from_json(old.data).filter(|data| !data.is_empty()).unwrap_or_default();
        let data = data.apply_writes(&changes.writes, policy).unwrap_or(data);
        let new = LocalSession {
            user: changes.login.clone().or(old.user),
            data: String::from_utf8_lossy(data.as_json()).into(),
        };
        (!changes.destroy).then(|| sessions.entry(id.to_owned()).or_insert(Some(new)).clone())?
    }
}

/// Implements the proxy's side of the header protocol, so the shop is the same under every strategy.
async fn handle_session(State(store): State<Arc<LocalStore>>, mut request: Request, next: Next) -> Response {
    let cookie_id = list_cookie_values(request.headers(), COOKIE_NAME)
        .next()
        .map(|id| String::from_utf8_lossy(id).into_owned());
    let existing = cookie_id.and_then(|id| Some((store.lock_sessions().get(&id)?.clone()?, id)));
    let is_new = existing.is_none();
    let (session, id) =
        existing.unwrap_or_else(|| (LocalSession::default(), hex::encode(rand::random::<[u8; 16]>())));
    let user = session.user.map(|user| headers::encode_text(&user).into_owned());
    for (name, value) in [(headers::USER, user), (headers::DATA, Some(session.data))] {
        if let Some(Ok(value)) = value.map(TryInto::try_into) {
            request.headers_mut().insert(name, value);
        }
    }

    let mut response = next.run(request).await;
    let policy = Policy { max_data_size: 1 << 20, ..Policy::default() };
    let changes = Changes::parse(response.headers(), &policy);
    headers::SESSION_HEADERS.iter().for_each(|name| drop(response.headers_mut().remove(name)));
    if changes == Changes::default() {
        return response;
    }
    let update = serde_json::json!({&id: store.apply_changes(&id, &changes, &policy)}).to_string();
    join_all(store.peers.iter().map(|peer| peer.request_json::<()>(Method::PUT, REPLICATION_PATH, &update)))
        .await;
    if is_new && let Ok(set_cookie) = format!("{COOKIE_NAME}={id}; HttpOnly; Path=/").try_into() {
        response.headers_mut().append(header::SET_COOKIE, set_cookie);
    }
    response
}
