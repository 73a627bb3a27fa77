//! Selects the server for a request.
//!
//! Weighted round robin and the Ketama ring come from `pingora-load-balancing`. It has no least
//! connections, nginx-compatible `ip_hash` or session pinning. Its `LoadBalancer` is not used: it
//! allocates a set and clones a `Backend` per selection, and holds only one algorithm, whereas every
//! strategy here falls back to round robin.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use pingora_load_balancing::Backend;
use pingora_load_balancing::selection::{BackendIter, BackendSelection, Consistent, RoundRobin};

use super::ip_hash;
use super::server::Server;
use crate::config::BalanceAlgorithm;
use crate::net::Endpoint;
use crate::session::SessionId;

/// The inputs of the sticky strategies.
#[derive(Clone, Copy)]
pub struct Affinity<'a> {
    pub client_ip: IpAddr,
    pub session_id: Option<SessionId>,
    /// The server name that is stored in the session.
    pub pinned_server: Option<&'a str>,
}

/// A snapshot of an upstream's servers, in config order.
pub struct ServerSet {
    pub servers: Vec<Arc<Server>>,
    strategy: Strategy,
    round_robin: Arc<RoundRobin>,
    /// The number of selections after which `round_robin` repeats.
    cycle_length: usize,
}

enum Strategy {
    RoundRobin,
    LeastConnections,
    IpHash,
    ConsistentIp(Arc<Consistent>),
    Session(Arc<Consistent>),
}

/// A `Backend`'s index in [`ServerSet::servers`]. pingora sorts its backends by address.
#[derive(Clone, Copy)]
struct ServerIndex(usize);

impl ServerSet {
    pub fn new(servers: Vec<Arc<Server>>, balance: BalanceAlgorithm) -> Self {
        let weights = || servers.iter().map(|server| server.settings.weight);
        // With weights of 100 and 200, the first server should not get 100 consecutive requests.
        let divisor = weights().reduce(compute_gcd).unwrap_or(1);
        let strategy = match balance {
            BalanceAlgorithm::RoundRobin => Strategy::RoundRobin,
            BalanceAlgorithm::LeastConnections => Strategy::LeastConnections,
            BalanceAlgorithm::IpHash => Strategy::IpHash,
            BalanceAlgorithm::ConsistentIp => Strategy::ConsistentIp(build_selector(&servers, 1)),
            BalanceAlgorithm::Session => Strategy::Session(build_selector(&servers, divisor)),
        };
        let cycle_length = weights().sum::<usize>() / divisor;
        Self { strategy, round_robin: build_selector(&servers, divisor), cycle_length, servers }
    }

    /// Returns the index of the server to try next.
    pub fn select_server(&self, affinity: Affinity<'_>, tried_indexes: &[usize]) -> Option<usize> {
        let is_eligible =
            |index: usize| !tried_indexes.contains(&index) && !self.servers[index].is_draining();
        let is_usable = |&index: &usize| is_eligible(index) && self.servers[index].is_available();
        // Enough ring points to reach a usable server, unless nearly all the weight is down.
        let search_ring =
            |ring, key: &[u8]| iterate_indexes(ring, key).take(16 * self.servers.len()).find(is_usable);
        let preferred = match &self.strategy {
            Strategy::RoundRobin => None,
            Strategy::LeastConnections => self.select_least_connections(is_usable),
            Strategy::IpHash => {
                ip_hash::iterate_candidates(&self.servers, affinity.client_ip).find(is_usable)
            }
            Strategy::ConsistentIp(ring) => search_ring(ring, affinity.client_ip.to_string().as_bytes()),
            // Fails over by hash, so that a session's concurrent requests all move to the same server.
            Strategy::Session(ring) => affinity.session_id.and_then(|id| {
                self.select_pinned(affinity.pinned_server, tried_indexes)
                    .or_else(|| search_ring(ring, id.as_str().as_bytes()))
            }),
        };
        let indexes = || 0..self.servers.len();
        preferred
            .or_else(|| (0..self.cycle_length).filter_map(|_| self.select_round_robin()).find(is_usable))
            .or_else(|| indexes().find(is_usable))
            // If every server is ejected, trying one is better than failing the request.
            .or_else(|| {
                indexes().find(|&index| is_eligible(index) && self.servers[index].passes_health_check())
            })
    }

    /// Only the first item of pingora's iterator respects the weights.
    fn select_round_robin(&self) -> Option<usize> {
        iterate_indexes(&self.round_robin, &[]).next()
    }

    fn select_pinned(&self, server_name: Option<&str>, tried_indexes: &[usize]) -> Option<usize> {
        let index = self.servers.iter().position(|server| Some(&*server.name) == server_name)?;
        (!tried_indexes.contains(&index) && !self.servers[index].requires_failover()).then_some(index)
    }

    /// Breaks ties by round robin.
    fn select_least_connections(&self, is_usable: impl Fn(&usize) -> bool) -> Option<usize> {
        let first = self.select_round_robin()?;
        let compute_load = |&index: &usize| {
            (self.servers[index].in_flight_count() << 20) / self.servers[index].settings.weight
        };
        (first..self.servers.len()).chain(0..first).filter(is_usable).min_by_key(compute_load)
    }
}

fn build_selector<S: BackendSelection>(servers: &[Arc<Server>], weight_divisor: usize) -> Arc<S> {
    let to_backend = |(index, server): (usize, &Arc<Server>)| {
        let address = match &server.target.endpoint {
            Endpoint::Tcp(address) => *address,
            // Ketama omits Unix sockets, so each gets a synthetic address derived from its path.
            Endpoint::Unix(path) => {
                let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(path);
                SocketAddr::from((Ipv6Addr::from_bits(hash.into()), 0))
            }
        };
        let mut backend =
            Backend::new_with_weight(&address.to_string(), server.settings.weight / weight_divisor).ok()?;
        backend.ext.insert(ServerIndex(index));
        Some(backend)
    };
    Arc::new(S::build(&servers.iter().enumerate().filter_map(to_backend).collect::<BTreeSet<_>>()))
}

/// Never ends, unless `selector` has no backends.
fn iterate_indexes<S>(selector: &Arc<S>, key: &[u8]) -> impl Iterator<Item = usize> + use<S>
where
    S: BackendSelection<Iter: BackendIter>,
{
    let mut backends = selector.iter(key);
    std::iter::from_fn(move || Some(backends.next()?.ext.get::<ServerIndex>()?.0))
}

fn compute_gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { compute_gcd(b, a % b) }
}
