//! `/livez`, `/readyz` and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use http::{StatusCode, header};
use prometheus::TextEncoder;

use super::state::AdminState;
use crate::telemetry::METRICS;

pub fn build_router() -> Router<Arc<AdminState>> {
    Router::new()
        .route("/livez", get(async || "ok\n"))
        .route("/readyz", get(check_readiness))
        .route("/metrics", get(export_metrics))
}

/// By default the store is not checked, because its outage would make every pod unready at once.
async fn check_readiness(State(admin): State<Arc<AdminState>>) -> (StatusCode, &'static str) {
    if admin.is_shutting_down.load(SeqCst) {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
    } else if admin.get_config().admin.ready_needs_store && admin.probe_store().await.is_err() {
        (StatusCode::SERVICE_UNAVAILABLE, "the store is unavailable\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

async fn export_metrics(State(admin): State<Arc<AdminState>>) -> Result<impl IntoResponse, StatusCode> {
    admin.runtime.load().update_server_gauges();
    let text = TextEncoder::new()
        .encode_to_string(&METRICS.gather())
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
