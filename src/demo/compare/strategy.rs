//! The strategies to compare, and the options of a run.

#[derive(Clone, Copy, PartialEq)]
pub enum SessionLocation {
    /// In the memory of the backend that created the session.
    Local,
    /// In the memory of every backend.
    Replicated,
    Cookie,
    Store,
}

pub struct Strategy {
    pub name: &'static str,
    pub(super) location: SessionLocation,
    /// The value of `upstreams.shop.balance`.
    pub(super) balance: &'static str,
}

pub const STRATEGIES: [Strategy; 7] = [
    Strategy { name: "local, round robin", location: SessionLocation::Local, balance: "round-robin" },
    Strategy { name: "cookie", location: SessionLocation::Cookie, balance: "round-robin" },
    Strategy { name: "replication", location: SessionLocation::Replicated, balance: "round-robin" },
    Strategy { name: "sticky: ip-hash", location: SessionLocation::Local, balance: "ip-hash" },
    Strategy { name: "sticky: consistent-ip", location: SessionLocation::Local, balance: "consistent-ip" },
    Strategy { name: "sticky: session", location: SessionLocation::Local, balance: "session" },
    Strategy { name: "central store", location: SessionLocation::Store, balance: "round-robin" },
];

pub struct CompareOptions {
    pub shopper_count: usize,
    pub seed: u64,
    /// Without it, the central store is SQLite.
    pub redis_url: Option<String>,
}
