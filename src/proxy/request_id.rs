//! `X-Request-Id`.

use http::{HeaderMap, HeaderValue};

use crate::http_headers::X_REQUEST_ID;

const MAX_REQUEST_ID_SIZE: usize = 200;

/// Always visible ASCII.
#[derive(Clone)]
pub enum RequestId {
    Received(HeaderValue),
    Generated([u8; 32]),
}

impl RequestId {
    pub fn take_or_generate(headers: &mut HeaderMap) -> Self {
        let is_valid = |id: &HeaderValue| {
            (1..=MAX_REQUEST_ID_SIZE).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic)
        };
        headers.remove(X_REQUEST_ID).filter(is_valid).map_or_else(Self::generate_random, Self::Received)
    }

    fn generate_random() -> Self {
        let mut digits = [0; 32];
        hex::encode_to_slice(rand::random::<u128>().to_ne_bytes(), &mut digits)
            .expect("two digits for each byte");
        Self::Generated(digits)
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Received(id) => id.as_bytes(),
            Self::Generated(digits) => digits,
        }
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).unwrap_or_default()
    }
}
