//! Active health checks. The passive checks and the state of both are in `server.rs`.
//!
//! The checks of `pingora-load-balancing` use pingora's own connectors, not the upstream's TLS
//! settings, and always pass for TLS unless its TLS stack is built in. A custom `HealthCheck` must be
//! `Send`, which [`Connection`] is not, and would save only the `rise` and `fall` counter.

use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use http::{HeaderValue, Request, header};

use super::balance::ServerSet;
use super::connection::Connection;
use super::discovery::resolve_address;
use super::request_body::RequestBody;
use super::server::Server;
use crate::config::{Diagnostic, HealthCheck, Protocol, UpstreamSettings};
use crate::net::is_resource_exhaustion;

/// Runs until `server_set` is dropped. Returns at once if `upstream` has no health check.
pub async fn run_health_checks(upstream: Arc<UpstreamSettings>, server_set: Weak<ArcSwap<ServerSet>>) {
    let Some(check) = &upstream.health else { return };
    while let Some(servers) = server_set.upgrade().map(|server_set| server_set.load().servers.clone()) {
        join_all(servers.into_iter().map(async |server| {
            let result = check_server(&server, check, upstream.protocol).await;
            let threshold = if result.is_ok() { check.rise } else { check.fall };
            server.record_health_check(result, threshold);
        }))
        .await;
        tokio::time::sleep(check.interval).await;
    }
}

/// Checks each server once, for `check --connect`. A failed address is only a warning if another
/// address of the same name passes.
pub async fn check_servers(upstream: &UpstreamSettings) -> Vec<Diagnostic> {
    let timeout = upstream.connect_timeout;
    let connect_only = HealthCheck { path: None, host: None, interval: timeout, timeout, fall: 1, rise: 1 };
    let check = upstream.health.as_ref().unwrap_or(&connect_only);
    let diagnostics = join_all(upstream.servers.iter().map(async |settings| {
        let location = format!("upstream {}, server {}", upstream.name, settings.origin.address);
        let build_diagnostic =
            |is_fatal, message| Diagnostic { is_error: is_fatal, location: location.clone(), message };
        let endpoints = match resolve_address(&settings.origin.address).await {
            Ok(endpoints) => endpoints,
            Err(error) => {
                return vec![build_diagnostic(true, format!("cannot resolve the host name: {error}"))];
            }
        };
        let results = join_all(endpoints.into_iter().map(async |endpoint| {
            let server = Server::new(upstream, settings, endpoint, &[]);
            let result = check_server(&server, check, upstream.protocol).await;
            result.map_err(|cause| format!("{}: {cause}", server.name))
        }));
        let results = results.await;
        let all_failed = results.iter().all(Result::is_err);
        results
            .into_iter()
            .filter_map(Result::err)
            .map(|message| build_diagnostic(all_failed, message))
            .collect()
    }));
    diagnostics.await.concat()
}

async fn check_server(server: &Server, check: &HealthCheck, protocol: Protocol) -> Result<(), String> {
    let result = tokio::time::timeout(check.timeout, send_check_request(server, check, protocol)).await;
    result.unwrap_or_else(|_| Err(format!("timed out after {:?}", check.timeout)))
}

async fn send_check_request(server: &Server, check: &HealthCheck, protocol: Protocol) -> Result<(), String> {
    let connection = match Connection::open(&server.target, protocol, false).await {
        Ok(connection) => connection,
        // A local shortage says nothing about the server, so its state is unchanged.
        Err(error) if is_resource_exhaustion(&error) && server.passes_health_check() => return Ok(()),
        Err(error) => return Err(error.to_string()),
    };
    let Some(path) = &check.path else { return Ok(()) };
    let mut request = Request::new(RequestBody::default());
    *request.uri_mut() = path.clone().into();
    request.headers_mut().extend(check.host.clone().map(|host| (header::HOST, host)));
    request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static("sessiongate-health"));
    match connection.send_once(&server.target, request, check.timeout).await? {
        status if status.is_success() || status.is_redirection() => Ok(()),
        status => Err(format!("status {}", status.as_u16())),
    }
}
