//! Pools of upstream connections. Each worker has one, and a client connection that authenticates with
//! NTLM or Negotiate gets a private one.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::connection::{Connection, Http2Connection};
use super::http1::Http1Connection;
use super::server::Server;
use crate::config::Protocol;

const MAX_IDLE_PER_SERVER: usize = 1024;
/// The lowest limit of concurrent streams that RFC 9113 recommends for a server.
const MAX_STREAMS: usize = 100;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Servers close idle connections after two seconds or more. A request that cannot be retried must not
/// race with that close.
const MAX_IDLE_TIME_WITHOUT_RETRY: Duration = Duration::from_secs(1);
const CLEANUP_INTERVAL: Duration = Duration::from_millis(500);

pub struct Pool {
    /// A private pool's connections are authenticated, so each is reused for as long as it is open.
    is_private: bool,
    by_server: RefCell<BTreeMap<*const Server, ServerConnections>>,
}

struct ServerConnections {
    /// Keeps the allocation alive, so that no other server can get the pointer that is this entry's key.
    server: Weak<Server>,
    /// Idle connections with their release times, the most recent last.
    http1: VecDeque<(Instant, Box<Http1Connection>)>,
    http2: Vec<Http2Connection>,
}

impl Pool {
    pub fn start() -> Rc<Self> {
        Self { is_private: false, by_server: RefCell::default() }.spawn_cleanup()
    }

    /// Dropping the pool closes its connections.
    pub fn start_private() -> Rc<Self> {
        Self { is_private: true, by_server: RefCell::default() }.spawn_cleanup()
    }

    fn spawn_cleanup(self) -> Rc<Self> {
        let pool = Rc::new(self);
        let weak_pool = Rc::downgrade(&pool);
        tokio::task::spawn_local(async move {
            while weak_pool.upgrade().map(|pool| pool.remove_stale_connections()).is_some() {
                tokio::time::sleep(CLEANUP_INTERVAL).await;
            }
        });
        pool
    }

    /// The index of the server to which a private pool has an open connection.
    pub(super) fn find_pinned_server(&self, servers: &[Arc<Server>]) -> Option<usize> {
        if !self.is_private {
            return None;
        }
        self.remove_stale_connections();
        let by_server = self.by_server.borrow();
        let has_connection = |entry: &ServerConnections| !entry.http1.is_empty() || !entry.http2.is_empty();
        servers.iter().position(|server| {
            !server.requires_failover() && by_server.get(&Arc::as_ptr(server)).is_some_and(has_connection)
        })
    }

    pub(super) fn take_connection(
        &self,
        server: &Arc<Server>,
        protocol: Protocol,
        is_replayable: bool,
    ) -> Option<Connection> {
        let mut by_server = self.by_server.borrow_mut();
        let entry = by_server.get_mut(&Arc::as_ptr(server))?;
        match protocol {
            Protocol::Http2 => entry
                .http2
                .iter()
                .find(|shared| !shared.is_closed() && shared.open_stream_count() < MAX_STREAMS)
                .cloned()
                .map(Connection::Http2),
            Protocol::Http1 => {
                let newest = entry.http1.pop_back_if(|(since, _)| {
                    is_replayable || self.is_private || since.elapsed() < MAX_IDLE_TIME_WITHOUT_RETRY
                });
                newest.map(|(_, connection)| Connection::Http1(connection))
            }
        }
    }

    pub(super) fn release_connection(&self, server: &Arc<Server>, mut connection: Box<Http1Connection>) {
        connection.make_idle();
        self.update_entry(server, |entry| {
            if entry.http1.len() == MAX_IDLE_PER_SERVER {
                entry.http1.pop_front();
            }
            entry.http1.push_back((Instant::now(), connection));
        });
    }

    /// An HTTP/2 connection is multiplexed, so other requests can use it as soon as it is open.
    pub(super) fn share_if_http2(&self, server: &Arc<Server>, connection: &Connection) {
        if let Connection::Http2(shared) = connection {
            self.update_entry(server, |entry| entry.http2.push(shared.clone()));
        }
    }

    fn update_entry(&self, server: &Arc<Server>, update: impl FnOnce(&mut ServerConnections)) {
        let new_entry = || ServerConnections {
            server: Arc::downgrade(server),
            http1: VecDeque::new(),
            http2: Vec::new(),
        };
        update(self.by_server.borrow_mut().entry(Arc::as_ptr(server)).or_insert_with(new_entry));
    }

    /// Drops connections that have timed out or been closed, and those of removed servers. Keeps one idle
    /// HTTP/2 connection per server.
    fn remove_stale_connections(&self) {
        let now = Instant::now();
        self.by_server.borrow_mut().retain(|_, entry| {
            entry.http1.retain_mut(|(since, connection)| {
                connection.check_idle() && (self.is_private || now - *since < IDLE_TIMEOUT)
            });
            let mut has_idle = false;
            entry.http2.retain(|shared| {
                !shared.is_closed()
                    && (shared.open_stream_count() > 0 || !std::mem::replace(&mut has_idle, true))
            });
            entry.server.strong_count() > 0
        });
    }
}
