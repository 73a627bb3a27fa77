//! The addresses of the servers that the proxy connects to.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use http::uri::PathAndQuery;
use url::{Position, Url};

use super::reader::{Field, ParseResult};
use super::tls;
use super::values::parse_socket_path;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub address: Address,
    pub is_tls: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// A name, or an IP address without brackets.
    Host(String, u16),
    Unix(PathBuf),
}

impl Origin {
    /// Splits a URL into its server and its path. `http://` may be left out.
    pub(super) fn parse(field: &Field<'_>) -> ParseResult<(Self, PathAndQuery)> {
        const EXPECTED: &str = "expected \"http://HOST:PORT\", \"https://HOST:PORT\" or \"unix:PATH\"";
        let text = field.as_str()?;
        if let Some(path) = parse_socket_path(text, field) {
            return Ok((
                Self { address: Address::Unix(path), is_tls: false },
                PathAndQuery::from_static("/"),
            ));
        }
        // A URL parser would read "3000" as the address 0.0.11.184.
        if let Ok(port) = text.trim_start_matches(':').parse::<u16>() {
            return Err(format!("add the host, as in \"http://127.0.0.1:{port}\""));
        }
        let scheme = if text.contains("://") { "" } else { "http://" };
        let url = Url::parse(&[scheme, text].concat()).map_err(|error| format!("{error}; {EXPECTED}"))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(
                "a user and password in the URL would not be sent; set an Authorization header".into()
            );
        }
        let ("http" | "https", Some(host), Some(port)) =
            (url.scheme(), url.host_str(), url.port_or_known_default())
        else {
            return Err(EXPECTED.into());
        };
        if host.contains([',', ';']) {
            return Err("put each server in its own quotes, as in [\"http://a:80\", \"http://b:80\"]".into());
        }
        let address = Address::Host(host.trim_matches(['[', ']']).to_owned(), port);
        let target = url[Position::BeforePath..Position::AfterQuery].parse().map_err(|_| EXPECTED)?;
        Ok((Self { address, is_tls: url.scheme() == "https" }, target))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// The URL of a request that the proxy originates, such as a webhook or a trace export.
#[derive(Clone)]
pub struct HttpUrl {
    pub origin: Origin,
    pub target: PathAndQuery,
    pub tls: Option<Arc<rustls::ClientConfig>>,
}

pub fn parse_http_url(field: &Field<'_>) -> ParseResult<HttpUrl> {
    let (origin, target) = Origin::parse(field)?;
    let tls = origin.is_tls.then(tls::build_default_client_config).transpose()?;
    Ok(HttpUrl { origin, target, tls })
}
