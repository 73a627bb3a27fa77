//! The names of the keys, and the members and scores of the indexes. docs/storage.md describes them.

use crate::clock::Millis;
use crate::session::{Session, SessionId};

/// Is added to the touch time of a session with a user, so that guests sort first.
pub const USER_SCORE_OFFSET: u64 = 10_000_000_000_000;
/// A stored time has 13 digits.
pub const MAX_STORED_TIME: Millis = USER_SCORE_OFFSET - 1;
/// Redis stores a sorted set of up to 128 members compactly. That covers about two million sessions.
const BUCKETS_PER_SHARD: u16 = 512;

/// The start of the SHA-1 of a user's name, or of a guest's id. It selects a bucket.
pub type Tag = [u8; 6];

#[derive(Clone)]
pub struct Keys {
    /// Everything before the shard.
    prefix: String,
}

/// A sorted set in each shard.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Index {
    /// Provisional sessions and those in format 1, by deadline.
    Deadlines,
    Provisional,
    /// Confirmed sessions in format 1, by touch score.
    Recent,
    /// Sessions in format 1 that have a user.
    Users,
    /// Confirmed sessions in format 2, by touch score.
    Activity,
    /// The buckets, each by a time that is not after its first deadline.
    Buckets,
}

impl Keys {
    pub fn new(prefix: &str) -> Self {
        Self { prefix: format!("{prefix}:v1:{{") }
    }

    pub fn build_session_key(&self, realm: &str, id: SessionId) -> String {
        [&self.prefix, id.get_shard_hex(), "}:s:", realm, ":", id.as_str()].concat()
    }

    pub fn build_blobs_key(&self, realm: &str, id: SessionId) -> String {
        [&self.prefix, id.get_shard_hex(), "}:b:", realm, ":", id.as_str()].concat()
    }

    pub fn build_shard_key(&self, shard: u8, name: &str) -> String {
        [self.prefix.as_str(), hex::Buffer::<1>::new().format(&[shard]), "}:", name].concat()
    }

    pub fn build_index_key(&self, shard: u8, index: Index) -> String {
        self.build_shard_key(shard, index.name())
    }
}

impl Index {
    pub fn name(self) -> &'static str {
        match self {
            Self::Deadlines => "deadlines",
            Self::Provisional => "provisional",
            Self::Recent => "recent",
            Self::Users => "users",
            Self::Activity => "activity",
            Self::Buckets => "buckets",
        }
    }

    /// Returns the realm and the id of a session's member.
    pub fn parse_member(self, shard: u8, member: &[u8]) -> Option<(String, SessionId)> {
        if self == Self::Activity {
            return parse_activity_member(shard, member);
        }
        parse_session_name(str::from_utf8(member).ok()?.split_once(':')?.1)
    }
}

pub fn compute_touch_score(session: &Session) -> u64 {
    session.times.touched_at + session.get_listed_user().map_or(0, |_| USER_SCORE_OFFSET)
}

/// Parses `REALM:ID`.
pub fn parse_session_name(name: &str) -> Option<(String, SessionId)> {
    let (realm, id) = name.split_once(':')?;
    Some((realm.to_owned(), SessionId::parse(id.as_bytes())?))
}

pub fn compute_text_tag(user: Option<&str>) -> String {
    user.map_or_else(|| "-".into(), |user| hex::encode(&sha1_smol::Sha1::from(user).digest().bytes()[..8]))
}

/// The member in every index but `activity` and the buckets.
pub fn build_text_member(realm: &str, id: SessionId, user: Option<&str>) -> String {
    [&compute_text_tag(user), realm, id.as_str()].join(":")
}

pub fn build_activity_member(realm: &str, id: SessionId) -> Vec<u8> {
    [&id.to_random_bytes(), realm.as_bytes()].concat()
}

fn parse_activity_member(shard: u8, member: &[u8]) -> Option<(String, SessionId)> {
    let (random_bytes, realm) = member.split_first_chunk()?;
    Some((str::from_utf8(realm).ok()?.to_owned(), SessionId::from_parts(shard, *random_bytes)))
}

pub fn compute_user_tag(user: &str) -> Tag {
    let digest = sha1_smol::Sha1::from(user).digest().bytes();
    std::array::from_fn(|index| digest[index])
}

pub fn compute_tag(id: SessionId, user: Option<&str>) -> Tag {
    let random_bytes = id.to_random_bytes();
    user.map_or_else(|| std::array::from_fn(|index| random_bytes[index]), compute_user_tag)
}

/// The bucket's key without the shard's prefix.
pub fn build_bucket_name(tag: Tag) -> String {
    format!("u:{:03x}", u16::from_be_bytes([tag[0], tag[1]]) % BUCKETS_PER_SHARD)
}

pub fn build_bucket_member(tag: Tag, realm: &str, id: SessionId) -> Vec<u8> {
    [&tag[..], &build_activity_member(realm, id)].concat()
}

pub fn parse_bucket_member(shard: u8, member: &[u8]) -> Option<(Tag, String, SessionId)> {
    let (tag, rest) = member.split_first_chunk()?;
    parse_activity_member(shard, rest).map(|(realm, id)| (*tag, realm, id))
}
