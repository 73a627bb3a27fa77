//! A session's record in Redis, parsed as docs/storage.md describes format 2.

use bytes::Buf;
use serde_json::Value;

use super::RedisServer;

pub struct StoredRecord {
    pub expires_at: u64,
    pub touched_at: u64,
    fields: Vec<(u8, Vec<u8>)>,
}

pub fn build_session_key(id: &str) -> String {
    format!("sessiongate:v1:{{{}}}:s:default:{id}", &id[..2])
}

impl StoredRecord {
    /// The times include the last touch in the `activity` index.
    pub fn read(redis: &RedisServer, id: &str) -> Self {
        let bytes: Vec<u8> = redis.run_command(&["GET", &build_session_key(id)]);
        let mut bytes = &bytes[9..];
        let [mut expires_at, mut touched_at, started_at, _, extension, max_lifetime] =
            [(); 6].map(|()| bytes.get_uint(6));
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let (tag, size) = (bytes.get_u8(), bytes.get_u32());
            fields.push((tag, bytes.copy_to_bytes(size as usize).to_vec()));
        }
        let index_key = format!("sessiongate:v1:{{{}}}:activity", &id[..2]);
        let members: Vec<(Vec<u8>, f64)> =
            redis.run_command(&["ZRANGE", &index_key, "0", "-1", "WITHSCORES"]);
        let entry = members.iter().find(|(member, _)| hex::encode(&member[..16]) == id[2..]);
        if let Some(time) =
            entry.map(|(_, score)| *score as u64 % 10_u64.pow(13)).filter(|time| *time > touched_at)
        {
            (touched_at, expires_at) =
                (time, expires_at.max((time + extension).min(started_at + max_lifetime)));
        }
        Self { expires_at, touched_at, fields }
    }

    pub fn list_fields(&self, tag: u8) -> Vec<&[u8]> {
        self.fields.iter().filter(|(field_tag, _)| *field_tag == tag).map(|(_, value)| &value[..]).collect()
    }

    pub fn get_data(&self) -> Value {
        serde_json::from_slice(self.list_fields(b'd')[0]).unwrap()
    }

    pub fn count_holders(&self) -> usize {
        self.list_fields(b'h').len()
    }
}
