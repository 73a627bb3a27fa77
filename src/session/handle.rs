//! Handles: a backend's credential for one session.
//!
//! A handle is derived from the token, which only the browser has, and a salt, which only the store has, so
//! neither a stolen cookie nor a store dump yields one. It also carries the blob key, which the store cannot
//! unwrap.

use sha2::{Digest, Sha256};

use super::cipher::Key;
use super::key::SessionKey;
use super::metadata::HANDLE_SALT_KEY;
use super::token::Proof;
use super::{Credential, Session, SessionId, Token};

pub struct Handle<'a> {
    pub realm: &'a str,
    pub id: SessionId,
    proof: Proof,
    pub blob_key: Key,
    mac: &'a str,
}

pub fn generate_salt() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

pub fn issue_handle(realm: &str, token: Token, session: &Session, key: &SessionKey) -> Option<String> {
    let (proof, blob_key) = (token.compute_proof(), key.derive_blob_key());
    let mac = compute_mac(proof, blob_key, session)?;
    Some([token.id.as_str(), &hex::encode(proof), &hex::encode(blob_key), &mac, realm].join("."))
}

fn compute_mac(proof: Proof, blob_key: Key, session: &Session) -> Option<String> {
    Some(hex::encode(
        &Sha256::new()
            .chain_update(proof)
            .chain_update(blob_key)
            .chain_update(session.metadata.get(HANDLE_SALT_KEY)?)
            .finalize()[..16],
    ))
}

impl<'a> Handle<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut parts = text.splitn(5, '.');
        let id = SessionId::parse(parts.next()?.as_bytes())?;
        let proof = hex::FromHex::from_hex(parts.next()?).ok()?;
        let blob_key = hex::FromHex::from_hex(parts.next()?).ok()?;
        Some(Self { id, proof, blob_key, mac: parts.next()?, realm: parts.next()? })
    }

    /// Whether a proxy issued it for this session, under any of its tokens.
    pub fn is_authentic(&self, session: &Session) -> bool {
        compute_mac(self.proof, self.blob_key, session)
            .is_some_and(|mac| Sha256::digest(mac) == Sha256::digest(self.mac))
    }

    pub fn to_credential(&self) -> Credential {
        Credential::from_proof(self.id, self.proof)
    }
}
