//! A Lua script and its SHA-1.
//!
//! `redis::Script` recovers from `NOSCRIPT` with `SCRIPT LOAD`, which the minimal ACL does not grant.
//! The router sends `EVAL` instead, and so needs the source, which that type keeps private.

pub struct Script {
    pub(super) source: String,
    pub(super) hash: String,
}

impl Script {
    pub fn new(source: String) -> Self {
        Self { hash: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}
