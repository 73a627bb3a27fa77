//! Resolves the configured host names to servers, and refreshes them periodically.
//!
//! `pingora-load-balancing` offers only a static list and a trait, so it would replace none of this.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;

use super::balance::ServerSet;
use super::server::Server;
use crate::config::{Address, ServerSettings, UpstreamSettings};
use crate::net::Endpoint;
use crate::telemetry::throttled;

const DNS_TIMEOUT: Duration = Duration::from_secs(5);
/// The refresh interval while an upstream has no servers, as when the backends start after the proxy.
const EMPTY_REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// Sorts the addresses, so that all proxies use the same order whatever order DNS returns.
pub async fn resolve_address(address: &Address) -> io::Result<Vec<Endpoint>> {
    match address {
        Address::Unix(path) => Ok(vec![Endpoint::Unix(path.clone())]),
        Address::Host(host, port) => {
            let query = tokio::time::timeout(DNS_TIMEOUT, tokio::net::lookup_host((host.as_str(), *port)));
            let mut addresses: Vec<_> = query.await??.collect();
            addresses.sort();
            Ok(addresses.into_iter().map(Endpoint::Tcp).collect())
        }
    }
}

/// A name that fails to resolve keeps the addresses that it has in `previous`.
pub async fn discover_servers(upstream: &UpstreamSettings, previous: &[Arc<Server>]) -> Vec<Arc<Server>> {
    let resolved = join_all(upstream.servers.iter().map(|settings| resolve_server(settings, previous))).await;
    let mut servers: Vec<Arc<Server>> = Vec::new();
    for (settings, endpoints) in upstream.servers.iter().zip(resolved) {
        for endpoint in endpoints {
            if !servers.iter().any(|server| server.target.endpoint == endpoint) {
                servers.push(Arc::new(Server::new(upstream, settings, endpoint, previous)));
            }
        }
    }
    servers
}

async fn resolve_server(settings: &ServerSettings, previous: &[Arc<Server>]) -> Vec<Endpoint> {
    let address = &settings.origin.address;
    resolve_address(address).await.unwrap_or_else(|error| {
        throttled!(warn, name = %address, cause = error.to_string(), "cannot resolve a server's host name");
        let same_name = previous.iter().filter(|server| server.settings.origin.address == *address);
        same_name.map(|server| server.target.endpoint.clone()).collect()
    })
}

/// Runs until `server_set` is dropped. Returns at once if no server has a host name.
pub async fn run_dns_refresh(upstream: Arc<UpstreamSettings>, server_set: Weak<ArcSwap<ServerSet>>) {
    if !upstream.servers.iter().any(has_host_name) {
        return;
    }
    let interval = upstream.resolve_interval;
    while let Some(is_empty) = server_set.upgrade().map(|server_set| server_set.load().servers.is_empty()) {
        tokio::time::sleep(if is_empty { interval.min(EMPTY_REFRESH_INTERVAL) } else { interval }).await;
        if let Some(server_set) = server_set.upgrade() {
            refresh_servers(&upstream, &server_set).await;
        }
    }
}

fn has_host_name(server: &ServerSettings) -> bool {
    matches!(&server.origin.address, Address::Host(host, _) if host.parse::<IpAddr>().is_err())
}

async fn refresh_servers(upstream: &UpstreamSettings, server_set: &ArcSwap<ServerSet>) {
    let previous = server_set.load().servers.clone();
    let mut servers = discover_servers(upstream, &previous).await;
    // Pools are keyed by `Arc` pointer, so an unchanged server must keep its `Arc`.
    for server in &mut servers {
        if let Some(unchanged) =
            previous.iter().find(|old| old.name == server.name && old.settings == server.settings)
        {
            *server = unchanged.clone();
        }
    }
    if !servers.iter().map(Arc::as_ptr).eq(previous.iter().map(Arc::as_ptr)) {
        let names = servers.iter().map(|server| &*server.name).collect::<Vec<_>>().join(" ");
        server_set.store(Arc::new(ServerSet::new(servers, upstream.balance)));
        tracing::info!(upstream = upstream.name, servers = names, "the servers have changed");
    }
}
