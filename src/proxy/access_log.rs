//! A request's access log line and its exported trace span.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use http::request::Parts;
use http::{HeaderValue, Method, StatusCode, Uri, Version, header};

use super::request_id::RequestId;
use crate::runtime::RuntimeState;
use crate::session::SessionId;
use crate::telemetry::trace::{self, Span};

/// Is written when it is dropped, at the end of the response body.
pub struct AccessLogEntry {
    is_logged: bool,
    span: Option<Span>,
    trace_id: Option<String>,
    started_at: Instant,
    request_id: RequestId,
    client: IpAddr,
    method: Method,
    uri: Uri,
    version: Version,
    host: Option<HeaderValue>,
    pub session_id: Option<SessionId>,
    pub route: Option<String>,
    pub server_name: Option<Arc<str>>,
    pub status: StatusCode,
    pub body_size: usize,
}

impl AccessLogEntry {
    /// `None` unless the request is logged or traced. Updates the trace context headers in `head`.
    pub fn new(
        runtime: &RuntimeState,
        head: &mut Parts,
        request_id: &RequestId,
        client: IpAddr,
        started_at: Instant,
    ) -> Option<Box<Self>> {
        let span = runtime.exporter.as_ref().and_then(|exporter| exporter.start_span(&mut head.headers));
        let is_logged = runtime.config.log.access;
        (is_logged || span.is_some()).then(|| {
            Box::new(Self {
                is_logged,
                span,
                trace_id: trace::get_trace_id(&head.headers),
                started_at,
                request_id: request_id.clone(),
                client,
                method: head.method.clone(),
                uri: head.uri.clone(),
                version: head.version,
                host: head.headers.get(header::HOST).cloned(),
                session_id: None,
                route: None,
                server_name: None,
                status: StatusCode::OK,
                body_size: 0,
            })
        })
    }
}

impl Drop for AccessLogEntry {
    /// Omits the query, because apps put their own secrets there.
    fn drop(&mut self) {
        let host = self.uri.authority().map(|authority| authority.as_str());
        let host = host.or_else(|| self.host.as_ref()?.to_str().ok()).unwrap_or_default();
        let (method, path, status) = (self.method.as_str(), self.uri.path(), self.status.as_u16());
        if self.is_logged {
            tracing::info!(
                target: "access",
                parent: None,
                client = %self.client,
                method,
                host,
                path,
                version = ?self.version,
                status,
                bytes = self.body_size,
                millis = self.started_at.elapsed().as_micros() as f64 / 1000.0,
                server = self.server_name.as_deref(),
                session = self.session_id.as_ref().map(SessionId::as_str),
                request_id = self.request_id.as_str(),
                trace_id = self.trace_id,
                "request"
            );
        }
        if let Some(span) = self.span.take() {
            let route = self.route.as_deref().unwrap_or_default();
            let attributes = [
                ("http.request.method", method),
                ("http.route", route),
                ("url.path", path),
                ("server.address", host),
                ("client.address", &self.client.to_string()),
                ("sessiongate.server", self.server_name.as_deref().unwrap_or_default()),
            ];
            span.end(format!("{method} {route}").trim_end(), status, &attributes);
        }
    }
}
