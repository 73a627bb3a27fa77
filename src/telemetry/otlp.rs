//! Exports spans in batches, as OTLP over HTTP in JSON.
//!
//! The SDK's `BatchSpanProcessor` is not used. It does not report the spans that it drops, and after a
//! reload it would block the worker that drops it until the collector has responded.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use bytes::Bytes;
use http::{Request, Response};
use opentelemetry_otlp::{Protocol, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{Span, SpanData, SpanExporter, SpanProcessor};
use tokio::sync::{Notify, mpsc, watch};

use super::{METRICS, throttled};
use crate::config::TracingSettings;
use crate::http_client::HttpClient;

const MAX_QUEUED_SPANS: usize = 8192;
const MAX_BATCH_SIZE: usize = 1024;
const BATCH_DELAY: Duration = Duration::from_millis(500);

/// Passes ended spans to the export task without blocking.
#[derive(Clone, Debug)]
pub struct SpanQueue {
    sender: mpsc::Sender<SpanData>,
    close_signal: Arc<Notify>,
    /// The export task holds the only receiver.
    task_handle: watch::Sender<()>,
}

impl SpanQueue {
    /// Spawns the export task, which ends when the queue is empty and either closed or dropped.
    pub fn start(settings: &TracingSettings) -> Self {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_SPANS);
        let close_signal = Arc::new(Notify::new());
        let (task_handle, task_guard) = watch::channel(());
        let export_loop = run_export_loop(settings.clone(), receiver, close_signal.clone());
        tokio::task::spawn_local(async move { drop((export_loop.await, task_guard)) });
        Self { sender, close_signal, task_handle }
    }

    pub async fn close_and_flush(&self) {
        self.close_signal.notify_one();
        self.task_handle.closed().await;
    }
}

impl SpanProcessor for SpanQueue {
    fn on_start(&self, _: &mut Span, _: &opentelemetry::Context) {}

    fn on_end(&self, span: SpanData) {
        if self.sender.try_send(span).is_err() {
            METRICS.dropped_spans.inc();
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

async fn run_export_loop(settings: TracingSettings, mut queue: mpsc::Receiver<SpanData>, close: Arc<Notify>) {
    let resource = Resource::builder_empty().with_service_name(settings.service_name.clone()).build();
    let builder = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .with_protocol(Protocol::HttpJson)
        .with_endpoint(settings.endpoint.target.as_str())
        .with_retry_policy(RetryPolicy::disabled())
        .with_http_client(CollectorClient(settings));
    let mut exporter = match builder.build() {
        Ok(exporter) => exporter,
        Err(error) => return tracing::error!(cause = %error, "cannot start the trace exporter"),
    };
    exporter.set_resource(&resource);
    while !(queue.is_closed() && queue.is_empty()) {
        if queue.len() < MAX_BATCH_SIZE && !queue.is_closed() {
            tokio::select! {
                () = tokio::time::sleep(BATCH_DELAY) => {}
                () = close.notified() => queue.close(),
            }
        }
        let batch: Vec<_> = iter::from_fn(|| queue.try_recv().ok()).take(MAX_BATCH_SIZE).collect();
        let span_count = batch.len() as u64;
        if span_count > 0 && exporter.export(batch).await.is_err() {
            METRICS.dropped_spans.inc_by(span_count);
        }
    }
}

/// Takes only the body from the exporter, so that `OTEL_*` variables cannot override the config.
struct CollectorClient(TracingSettings);

/// Omits `tracing.headers`, which may hold credentials.
impl fmt::Debug for CollectorClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CollectorClient")
    }
}

#[async_trait::async_trait]
impl opentelemetry_http::HttpClient for CollectorClient {
    async fn send_bytes(
        &self,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, opentelemetry_http::HttpError> {
        let TracingSettings { endpoint, headers, .. } = &self.0;
        // A new connection for each batch: a failed batch is lost, and an idle connection can be stale.
        let client = HttpClient::new(&endpoint.origin.address, endpoint.tls.clone());
        let client = client.with_headers(headers.clone());
        // The exporter indents its JSON, which more than doubles its size.
        let lines: Vec<_> = request.body().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).collect();
        let result = client.post_json(endpoint.target.as_str(), lines.concat()).await;
        // Logged here, because the exporter's own error omits the cause.
        result.inspect_err(|error| throttled!(warn, cause = error.to_string(), "trace export failed"))?;
        Ok(Response::default())
    }
}
