//! The secrets that rotations have replaced, which are still recognised for a grace period.

use std::fmt;

use super::SecretHash;
use crate::clock::Millis;

/// How long an old token is recognised, so that its requests are not given a new cookie.
pub const ROTATION_GRACE: Millis = 10_000;

/// Old secrets' hashes, newest first, each with the end of its grace period.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RetiredSecrets(Vec<(SecretHash, Millis)>);

impl RetiredSecrets {
    /// Bounds the record of a session that rotates on every response.
    const MAX_COUNT: usize = 64;

    /// Reads what `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let parse_entry = |entry: &str| {
            let (hash, grace_end) = entry.split_once(':')?;
            Some((SecretHash::parse(hash.as_bytes())?, grace_end.parse().ok()?))
        };
        text.split_whitespace().map(parse_entry).collect::<Option<_>>().map(Self)
    }

    pub(super) fn add_secret(&mut self, secret: SecretHash, now: Millis) {
        self.remove_expired(now);
        self.0.truncate(Self::MAX_COUNT - 1);
        self.0.insert(0, (secret, now + ROTATION_GRACE));
    }

    pub(super) fn remove_expired(&mut self, now: Millis) {
        self.0.retain(|&(_, grace_end)| grace_end > now);
    }

    pub(super) fn contains(&self, hash: SecretHash, now: Millis) -> bool {
        self.0.iter().any(|&(retired, grace_end)| retired == hash && grace_end > now)
    }
}

impl fmt::Display for RetiredSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (hash, grace_end)) in self.0.iter().enumerate() {
            write!(f, "{}{}:{grace_end}", if index == 0 { "" } else { " " }, hash.as_str())?;
        }
        Ok(())
    }
}
