//! `/v1/status` and `/v1/drain`: this proxy's traffic and servers.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::auth::AdminAuth;
use super::input::JsonBody;
use super::problem::{ApiResult, Problem};
use super::state::AdminState;
use crate::clock::get_uptime_millis;
use crate::telemetry::{METRICS, Traffic};

#[derive(Serialize, ToSchema)]
pub struct Status {
    version: &'static str,
    uptime_seconds: f64,
    connections: i64,
    traffic: Traffic,
    /// Whether any route has a page cache.
    caches_pages: bool,
    store: StoreStatus,
    servers: Vec<ServerStatus>,
}

#[derive(Serialize, ToSchema)]
struct StoreStatus {
    /// Without its password.
    url: String,
    read_seconds: f64,
    /// The error of the test read, if it failed.
    error: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct ServerStatus {
    upstream: String,
    server: String,
    up: bool,
    draining: bool,
    /// The config says to drain it, which the API cannot undo.
    drained_by_config: bool,
    requests: usize,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    upstream: String,
    server: String,
    drain: bool,
}

/// Read this proxy's totals, and the health of its store and servers
#[utoipa::path(get, path = "/v1/status", operation_id = "status", responses((status = 200, body = Status)))]
pub async fn get_status(_: AdminAuth, State(admin): State<Arc<AdminState>>) -> Json<Status> {
    let (runtime, started_at) = (admin.runtime.load_full(), std::time::Instant::now());
    let error = admin.probe_store().await.err().map(|error| error.cause().into());
    let store = StoreStatus {
        url: runtime.config.store.location.to_string(),
        read_seconds: started_at.elapsed().as_secs_f64(),
        error,
    };
    let servers = runtime.upstreams.iter().flat_map(|upstream| {
        upstream.list_servers().into_iter().map(|server| ServerStatus {
            upstream: upstream.settings.name.clone(),
            server: server.name.to_string(),
            up: server.is_up(),
            draining: server.is_draining(),
            drained_by_config: server.settings.drain,
            requests: server.in_flight_count(),
        })
    });
    Json(Status {
        version: env!("CARGO_PKG_VERSION"),
        uptime_seconds: get_uptime_millis() as f64 / 1000.0,
        connections: METRICS.connections.get(),
        traffic: METRICS.get_traffic_totals(),
        caches_pages: runtime.config.cache.is_enabled,
        store,
        servers: servers.collect(),
    })
}

/// Stop or resume sending new sessions to a server
///
/// It applies to this proxy alone, until it restarts.
#[utoipa::path(post, path = "/v1/drain", operation_id = "drain", request_body = Drain, responses((status = 204)))]
pub async fn set_draining(
    _: AdminAuth,
    State(admin): State<Arc<AdminState>>,
    JsonBody(input): JsonBody<Drain>,
) -> ApiResult<StatusCode> {
    let servers = admin
        .runtime
        .load()
        .find_upstream(&input.upstream)
        .map(|upstream| upstream.list_servers())
        .unwrap_or_default();
    let server = servers.iter().find(|server| *server.name == input.server);
    let server = server
        .ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "there is no such server; see /v1/status"))?;
    server.set_draining(input.drain);
    tracing::info!(server = &*server.name, drain = input.drain, "an operator changed a server's drain state");
    Ok(StatusCode::NO_CONTENT)
}
