//! nginx's `ip_hash` algorithm, so that clients keep their servers when this proxy replaces nginx.

use std::net::IpAddr;
use std::sync::Arc;

use super::server::Server;

/// After this many unavailable candidates, nginx falls back to round robin.
const MAX_CANDIDATES: usize = 21;

/// Yields indexes into `servers` in the order that nginx tries them. IPv4 is hashed by /24 network.
pub fn iterate_candidates(servers: &[Arc<Server>], client_ip: IpAddr) -> impl Iterator<Item = usize> {
    let key = match client_ip {
        IpAddr::V4(address) => address.octets()[..3].to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let total_weight = servers.iter().map(|server| server.settings.weight).sum();
    let mut hash = 89;
    (0..MAX_CANDIDATES).map_while(move |_| {
        hash = key.iter().fold(hash, |hash, &byte| (hash * 113 + usize::from(byte)) % 6271);
        let point = usize::checked_rem(hash, total_weight)?;
        let mut cumulative_weight = 0;
        servers.iter().position(|server| {
            cumulative_weight += server.settings.weight;
            point < cumulative_weight
        })
    })
}
