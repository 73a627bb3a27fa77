//! Copies bytes in both directions after a 101, as for a WebSocket.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::{Instant, sleep_until};

use crate::net::DeferredWriteStream;
use crate::session_service::SessionWatcher;
use crate::upstream::ResponseBody;

/// Most sockets are idle or carry small messages, so a buffer grows only when it is filled.
const INITIAL_BUFFER_SIZE: usize = 1024;
const MAX_BUFFER_SIZE: usize = 64 << 10;

pub struct Tunnel {
    pub(super) backend: DeferredWriteStream,
    /// The bytes that were read from the backend together with its response head.
    pub(super) buffered_bytes: Bytes,
    pub(super) idle_timeout: Duration,
    pub(super) watcher: Option<SessionWatcher>,
    /// Keeps the tunnel counted as a request on its server.
    pub(super) _in_flight_guard: Box<ResponseBody>,
}

impl Tunnel {
    pub async fn run_tunnel(self: Box<Self>, client: impl AsyncRead + AsyncWrite) {
        let Self { backend, buffered_bytes, idle_timeout, watcher, _in_flight_guard } = *self;
        let last_traffic_at = Cell::new(Instant::now());
        let record_traffic = || {
            last_traffic_at.set(Instant::now());
            watcher.iter().for_each(|watcher| watcher.record_traffic());
        };
        let (from_client, to_client) = split(client);
        let (from_backend, to_backend) = split(backend);
        // A client may close its half and continue reading. The tunnel ends with the backend's half.
        let client_to_backend = async {
            copy_bytes(from_client, to_backend, &record_traffic).await?;
            pending::<io::Result<()>>().await
        };
        let backend_to_client =
            copy_bytes(buffered_bytes.as_ref().chain(from_backend), to_client, &record_traffic);
        let idle_expiry = async {
            while last_traffic_at.get().elapsed() < idle_timeout {
                sleep_until(last_traffic_at.get() + idle_timeout).await;
            }
        };
        let session_end = async {
            match &watcher {
                Some(watcher) => watcher.wait_for_session_end().await,
                None => pending().await,
            }
        };
        tokio::select! {
            _ = client_to_backend => {}
            _ = backend_to_client => {}
            () = idle_expiry => {}
            () = session_end => {}
        }
    }
}

async fn copy_bytes(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    record_traffic: &impl Fn(),
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(INITIAL_BUFFER_SIZE);
    while reader.read_buf(&mut buffer).await? > 0 {
        record_traffic();
        writer.write_all(&buffer).await?;
        writer.flush().await?;
        let size = buffer.len();
        buffer.clear();
        buffer.reserve((2 * size).min(MAX_BUFFER_SIZE));
    }
    writer.shutdown().await
}
