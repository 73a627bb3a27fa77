//! Authenticated encryption with the configured keys. The first key encrypts, and any key decrypts.

use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use sha2::{Digest, Sha256};

use super::{StoreError, StoreResult};

const KEY_ID_SIZE: usize = 4;
const NONCE_SIZE: usize = 24;

pub struct Keyring(Vec<([u8; KEY_ID_SIZE], XChaCha20Poly1305)>);

impl Keyring {
    pub fn new(keys: &[[u8; 32]]) -> Self {
        let compute_key_id = |key: &[u8; 32]| {
            let digest = Sha256::digest(key);
            std::array::from_fn(|index| digest[index])
        };
        Self(keys.iter().map(|key| (compute_key_id(key), XChaCha20Poly1305::new(key.into()))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn uses_newest_key(&self, encrypted: &[u8]) -> bool {
        self.0.first().is_some_and(|(key_id, _)| encrypted.starts_with(key_id))
    }

    /// `owner` and `name` are associated data, so the value does not decrypt under another session or name.
    pub fn encrypt_value(&self, owner: &str, name: &str, plaintext: &[u8]) -> StoreResult<Vec<u8>> {
        let (key_id, cipher) = self.0.first().ok_or_else(build_missing_key_error)?;
        let nonce: [u8; NONCE_SIZE] = rand::random();
        let associated_data = [owner, name].concat();
        let ciphertext =
            cipher.encrypt(&nonce.into(), Payload { msg: plaintext, aad: associated_data.as_bytes() });
        Ok([&key_id[..], &nonce, &ciphertext.map_err(StoreError::unavailable)?].concat())
    }

    pub fn decrypt_value(&self, owner: &str, name: &str, encrypted: &[u8]) -> StoreResult<Vec<u8>> {
        let (key_id, rest) = encrypted.split_first_chunk().ok_or_else(StoreError::corrupt_record)?;
        let (nonce, ciphertext) =
            rest.split_first_chunk::<NONCE_SIZE>().ok_or_else(StoreError::corrupt_record)?;
        let (_, cipher) = self.0.iter().find(|(id, _)| id == key_id).ok_or_else(build_missing_key_error)?;
        let associated_data = [owner, name].concat();
        let plaintext =
            cipher.decrypt(nonce.into(), Payload { msg: ciphertext, aad: associated_data.as_bytes() });
        plaintext.map_err(|_| StoreError::unavailable("an encrypted value failed authentication"))
    }
}

fn build_missing_key_error() -> StoreError {
    StoreError::unavailable("a session is encrypted with a key that this proxy does not have")
}
