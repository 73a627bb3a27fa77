//! Authenticated encryption under the keys of sessions and tokens. A ciphertext starts with its random nonce.
//!
//! Each such key encrypts few values, so 96-bit nonces do not repeat. A store key encrypts every session's,
//! which is why that uses XChaCha20.

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

pub type Key = [u8; 32];

/// Binding `context` keeps a ciphertext from being moved to another field.
pub fn encrypt_bytes(key: &Key, context: &str, plaintext: &[u8]) -> Vec<u8> {
    let nonce: [u8; NONCE_LEN] = rand::random();
    let mut output = Vec::with_capacity(NONCE_LEN + plaintext.len() + CHACHA20_POLY1305.tag_len());
    output.extend_from_slice(&nonce);
    output.extend_from_slice(plaintext);
    let tag = build_cipher(key)
        .seal_in_place_separate_tag(Nonce::from(&nonce), Aad::from(context), &mut output[NONCE_LEN..])
        .expect("only a plaintext of 256 GiB fails");
    output.extend_from_slice(tag.as_ref());
    output
}

pub fn decrypt_bytes(key: &Key, context: &str, ciphertext: &[u8]) -> Option<Vec<u8>> {
    let (nonce, ciphertext) = ciphertext.split_first_chunk::<NONCE_LEN>()?;
    let mut output = ciphertext.to_vec();
    let size =
        build_cipher(key).open_in_place(Nonce::from(nonce), Aad::from(context), &mut output).ok()?.len();
    output.truncate(size);
    Some(output)
}

fn build_cipher(key: &Key) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, key).expect("the algorithm takes a key of 32 bytes"))
}
