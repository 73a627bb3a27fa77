//! The start of a client connection: PROXY header, TLS handshake and HTTP version detection.

use std::io;
use std::net::IpAddr;

use proxy_header::{ParseConfig, ProxyHeader};
use tokio_rustls::TlsAcceptor;

use super::rewind::RewindStream;
use crate::config::Config;
use crate::net::{DeferredWriteStream, Stream};
use crate::telemetry::throttled;

pub const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";

/// Returns the client's address, and a stream with enough bytes in `unread` to detect the HTTP version.
pub async fn perform_handshake(
    stream: Stream,
    mut peer: IpAddr,
    is_tls: bool,
    has_proxy_header: bool,
    config: &Config,
) -> io::Result<(RewindStream, IpAddr)> {
    let mut stream = RewindStream::new(stream);
    if has_proxy_header {
        if !config.is_trusted_proxy(peer) {
            throttled!(warn, %peer, "refused a PROXY protocol connection from a peer that is not in trusted_proxies");
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        peer = read_proxy_header(&mut stream).await?.unwrap_or(peer);
    }
    let mut negotiated_http2 = false;
    if is_tls {
        let acceptor = TlsAcceptor::from(config.tls.clone().ok_or(io::ErrorKind::Unsupported)?);
        let transport: Stream = if stream.unread.is_empty() { stream.inner } else { Box::new(stream) };
        let tls_stream = acceptor.accept(transport).await?;
        negotiated_http2 = tls_stream.get_ref().1.alpn_protocol() == Some(b"h2");
        stream = RewindStream::new(Box::new(tls_stream));
    }
    while stream.unread.len() < HTTP2_PREFACE.len() && HTTP2_PREFACE.starts_with(&stream.unread) {
        stream.read_more().await?;
    }
    if negotiated_http2 && !stream.unread.starts_with(HTTP2_PREFACE) {
        return Err(io::Error::other("the client negotiated h2 but sent no HTTP/2 preface"));
    }
    Ok((RewindStream { inner: DeferredWriteStream::new(stream.inner), unread: stream.unread }, peer))
}

/// Returns the client's address, or `None` for the load balancer's own connection.
async fn read_proxy_header(stream: &mut RewindStream<Stream>) -> io::Result<Option<IpAddr>> {
    loop {
        stream.read_more().await?;
        match ProxyHeader::parse(&stream.unread, ParseConfig::default()) {
            Ok((header, size)) => {
                let source = header.proxied_address().map(|addresses| addresses.source.ip().to_canonical());
                stream.unread.drain(..size);
                return Ok(source);
            }
            Err(proxy_header::Error::BufferTooShort) => {}
            Err(error) => {
                throttled!(warn, "refused a connection that did not start with a PROXY header");
                return Err(io::Error::other(error));
            }
        }
    }
}
