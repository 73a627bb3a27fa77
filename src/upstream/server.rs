//! One address of an upstream, and its health state.
//!
//! Failed requests eject a server for a short time. `pingora-load-balancing` has no such passive check.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::connection::Target;
use super::error::UpstreamError;
use crate::clock::get_uptime_millis;
use crate::config::{ServerSettings, UpstreamSettings};
use crate::net::Endpoint;

/// A refused or broken connection fails fast, so trying the server again soon is cheap.
const ERROR_EJECTION_MILLIS: u64 = 1000;
const TIMEOUT_EJECTION_MILLIS: u64 = 10_000;
/// Fewer consecutive failures are attributed to the requests, not to the server.
const MAX_CONSECUTIVE_FAILURES: usize = 3;

pub struct Server {
    /// The address, as it appears in logs, metrics and session pins.
    pub name: Arc<str>,
    pub upstream_name: String,
    pub settings: ServerSettings,
    pub(super) target: Target,
    /// Kept across reloads.
    health: Arc<HealthState>,
}

#[derive(Default)]
struct HealthState {
    in_flight_count: AtomicUsize,
    /// The uptime in milliseconds until which the server is skipped, or 0 once it has recovered.
    ejected_until: AtomicU64,
    consecutive_failures: AtomicUsize,
    fails_health_check: AtomicBool,
    is_drained_by_admin: AtomicBool,
    /// Consecutive health checks whose result contradicts `fails_health_check`.
    contradicting_checks: AtomicUsize,
}

/// Counts as a request in flight on the server until it is dropped.
pub struct InFlightGuard(pub Arc<Server>);

impl Server {
    pub(super) fn new(
        upstream: &UpstreamSettings,
        settings: &ServerSettings,
        endpoint: Endpoint,
        previous_servers: &[Arc<Self>],
    ) -> Self {
        let previous = previous_servers.iter().find(|server| server.target.endpoint == endpoint);
        let health = previous.map(|server| server.health.clone()).unwrap_or_default();
        if upstream.health.is_none() {
            health.fails_health_check.store(false, Relaxed);
        }
        let tls = upstream.tls.as_ref().filter(|_| settings.origin.is_tls);
        Self {
            name: endpoint.to_string().into(),
            upstream_name: upstream.name.clone(),
            settings: settings.clone(),
            target: Target::new(&settings.origin, endpoint, tls, upstream.tls_server_name.as_ref()),
            health,
        }
    }

    pub fn in_flight_count(&self) -> usize {
        self.health.in_flight_count.load(Relaxed)
    }

    pub fn is_draining(&self) -> bool {
        self.settings.drain || self.health.is_drained_by_admin.load(Relaxed)
    }

    pub fn set_draining(&self, is_draining: bool) {
        self.health.is_drained_by_admin.store(is_draining, Relaxed);
    }

    pub(super) fn passes_health_check(&self) -> bool {
        !self.health.fails_health_check.load(Relaxed)
    }

    /// Whether it passes its health check and has recovered from any ejection.
    pub fn is_up(&self) -> bool {
        self.passes_health_check() && self.health.ejected_until.load(Relaxed) == 0
    }

    /// Whether it is up, or its ejection has expired so that a request may try it again.
    pub(super) fn is_available(&self) -> bool {
        let until = self.health.ejected_until.load(Relaxed);
        self.passes_health_check() && (until == 0 || until <= get_uptime_millis())
    }

    /// Whether pinned sessions must move: it fails its health check or is unreachable. Slow or broken
    /// responses do not justify losing the state that the server holds for them.
    pub(super) fn requires_failover(&self) -> bool {
        !self.passes_health_check() || (!self.is_available() && !self.has_reached_failure_limit())
    }

    pub(super) fn begin_request(self: &Arc<Self>) -> InFlightGuard {
        self.health.in_flight_count.fetch_add(1, Relaxed);
        // Extends an ejection, so that only this request probes a failed server.
        let extend =
            |until: u64| (until != 0).then(|| until.max(get_uptime_millis() + ERROR_EJECTION_MILLIS));
        let _ = self.health.ejected_until.try_update(Relaxed, Relaxed, extend);
        InFlightGuard(self.clone())
    }

    pub(super) fn record_connect(&self) {
        if !self.has_reached_failure_limit() {
            self.clear_ejection();
        }
    }

    pub(super) fn record_response(&self) {
        if self.health.consecutive_failures.load(Relaxed) != 0 {
            self.health.consecutive_failures.store(0, Relaxed);
        }
        self.clear_ejection();
    }

    pub(super) fn record_connect_failure(&self, error: &io::Error) {
        // Earlier failures do not count against a server that restarts.
        self.health.consecutive_failures.store(0, Relaxed);
        self.eject_server(error.kind() == io::ErrorKind::TimedOut, error);
    }

    pub(super) fn record_request_failure(&self, error: &UpstreamError) {
        if self.health.consecutive_failures.fetch_add(1, Relaxed) + 1 >= MAX_CONSECUTIVE_FAILURES {
            self.eject_server(matches!(error, UpstreamError::Timeout(_)), error);
        }
    }

    /// `threshold` consecutive results that contradict the current state change it.
    pub(super) fn record_health_check(&self, result: Result<(), String>, threshold: usize) {
        let health = &self.health;
        if result.is_ok() {
            self.record_connect();
        }
        if result.is_ok() == self.passes_health_check() {
            return health.contradicting_checks.store(0, Relaxed);
        }
        if health.contradicting_checks.fetch_add(1, Relaxed) + 1 < threshold {
            return;
        }
        health.contradicting_checks.store(0, Relaxed);
        health.fails_health_check.store(result.is_err(), Relaxed);
        match result {
            Ok(()) => {
                self.record_response();
                tracing::info!(server = &*self.name, "a server passes its health check again");
            }
            Err(cause) => tracing::warn!(server = &*self.name, cause, "a server fails its health check"),
        }
    }

    fn has_reached_failure_limit(&self) -> bool {
        self.health.consecutive_failures.load(Relaxed) >= MAX_CONSECUTIVE_FAILURES
    }

    fn eject_server(&self, is_timeout: bool, cause: &dyn Display) {
        let millis = if is_timeout { TIMEOUT_EJECTION_MILLIS } else { ERROR_EJECTION_MILLIS };
        if self.health.ejected_until.swap(get_uptime_millis() + millis, Relaxed) == 0 {
            tracing::warn!(server = &*self.name, cause = cause.to_string(), "a server is down");
        }
    }

    /// Reads before it writes, so that workers do not contend for a healthy server's cache line.
    fn clear_ejection(&self) {
        let until = &self.health.ejected_until;
        if until.load(Relaxed) != 0 && until.swap(0, Relaxed) != 0 {
            tracing::info!(server = &*self.name, "a server is up again");
        }
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.0.health.in_flight_count.fetch_sub(1, Relaxed);
    }
}
