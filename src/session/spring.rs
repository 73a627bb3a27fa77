//! Reads the hash in which Spring Session keeps a session.

mod java;
mod security;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use sha2::{Digest, Sha256};

use self::security::Authentication;
use super::attributes::get_field_size;
use super::{Attributes, Session, SessionId, json};
use crate::clock::Millis;

const SECURITY_CONTEXT: &str = "SPRING_SECURITY_CONTEXT";
const PRINCIPAL_NAME: &str =
    "org.springframework.session.FindByIndexNameSessionRepository.PRINCIPAL_NAME_INDEX_NAME";
/// Spring Security sets it to end a session, and deletes the hash only at that session's next request.
pub const EXPIRED_FIELD: &str =
    "sessionAttr:org.springframework.session.security.SpringSessionBackedSessionInformation.EXPIRED";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpringSettings {
    pub namespace: String,
    pub cookie: String,
    /// A login has all of them. If `None`, an authentication with a single factor is treated as a guest.
    pub required_authorities: Option<Vec<String>>,
}

pub struct SpringSession {
    /// Has only the user and the scalar attributes.
    pub session: Session,
    /// Whether the user was omitted because `required_authorities` is not set.
    pub needs_required_authorities: bool,
    pub last_accessed: Millis,
    /// Negative if it never expires.
    pub interval_seconds: i64,
    /// `lastAccessedTime` as it is stored.
    pub stored_time: Vec<u8>,
}

/// Spring's id for the session, which is also its secret. A servlet app's cookie has it in base64,
/// and a WebFlux app's has it unencoded.
pub fn parse_cookie_id(cookie: &[u8]) -> Option<String> {
    BASE64_STANDARD.decode(cookie).ok().and_then(|decoded| parse_id(&decoded)).or_else(|| parse_id(cookie))
}

fn parse_id(id: &[u8]) -> Option<String> {
    // A colon could reach Spring's other keys, and `sessions:expirations` is a sorted set.
    let is_id = (1..=128).contains(&id.len())
        && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
        && id != b"expirations";
    is_id.then(|| String::from_utf8_lossy(id).into())
}

/// An id that backends may see, because it is not a credential.
pub fn derive_public_id(id: &str) -> Option<SessionId> {
    SessionId::parse(format!("00{}", hex::encode(&Sha256::digest(id)[..16])).as_bytes())
}

/// Reads either serializer's output. A Java object becomes a map of its fields.
fn deserialize_value(stored: &[u8]) -> Option<Value> {
    if let Some(stream) = stored.strip_prefix(java::MAGIC) {
        return java::parse_stream(stream);
    }
    let value: Value = serde_json::from_slice(stored).ok()?;
    // Jackson can put a class name before a number.
    match value.as_array().map(Vec::as_slice) {
        Some([Value::String(class), inner]) if class.starts_with("java.lang.") => Some(inner.clone()),
        _ => Some(value),
    }
}

impl SpringSession {
    /// `None` unless the session is live. Attributes that would exceed `max_size` are left out.
    pub fn from_fields(
        fields: &[(&[u8], &[u8])],
        required_authorities: Option<&[String]>,
        now: Millis,
        max_size: usize,
    ) -> Option<Self> {
        let get_field =
            |name: &str| fields.iter().find(|field| field.0 == name.as_bytes()).map(|field| field.1);
        let get_attribute = |name: &str| deserialize_value(get_field(&format!("sessionAttr:{name}"))?);
        let stored_time = get_field("lastAccessedTime")?;
        let (last_accessed, interval_seconds) = (
            deserialize_value(stored_time)?.as_u64()?,
            deserialize_value(get_field("maxInactiveInterval")?)?.as_i64()?,
        );
        // The indexed repository keeps a hash after a logout, with an interval of 0.
        let expires_at = u64::try_from(interval_seconds)
            .map(|seconds| last_accessed.saturating_add(seconds.saturating_mul(1000)));
        let is_expired =
            get_field(EXPIRED_FIELD).and_then(deserialize_value).is_some_and(|flag| flag == true);
        if is_expired || interval_seconds == 0 || expires_at.is_ok_and(|expires_at| expires_at <= now) {
            return None;
        }
        let context = get_attribute(SECURITY_CONTEXT).unwrap_or_default();
        let authentication = Authentication::from_context(&context);
        let login = authentication.as_ref().filter(|authentication| match required_authorities {
            Some(required) => authentication.has_authorities(required),
            None => !authentication.may_lack_second_factor(),
        });
        let needs_required_authorities =
            required_authorities.is_none() && authentication.is_some() && login.is_none();
        // The index attribute outlasts a logout and a change of user, so it is only a fallback name.
        let user = login.and_then(|login| {
            login
                .get_user()
                .map(str::to_owned)
                .or_else(|| Some(get_attribute(PRINCIPAL_NAME)?.as_str()?.into()))
        });
        let mut scalars: Vec<(String, String)> =
            fields.iter().filter_map(|(name, stored)| parse_scalar_attribute(name, stored)).collect();
        scalars.sort_by_key(|(name, value)| (name.len() + value.len(), name.clone()));
        let mut size = 1;
        scalars.retain(|(name, value)| {
            size += get_field_size(name.as_bytes(), value.as_bytes());
            size <= max_size
        });
        let data = Attributes::from_pairs(scalars.iter().map(|(name, value)| (&**name, &**value)));
        let session = Session { user, data, ..Session::default() };
        Some(Self {
            session,
            needs_required_authorities,
            last_accessed,
            interval_seconds,
            stored_time: stored_time.into(),
        })
    }

    /// Serializes a short ASCII string as this session's serializer does.
    pub fn serialize_string(&self, text: &str) -> Vec<u8> {
        match self.stored_time.starts_with(java::MAGIC) {
            true => {
                [java::MAGIC, &[java::STRING], &(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
            }
            false => json::quote_string(text).into(),
        }
    }

    /// Serializes `now` in the format of the stored `lastAccessedTime`.
    pub fn serialize_time(&self, now: Millis) -> Vec<u8> {
        if self.stored_time.starts_with(java::MAGIC) {
            [&self.stored_time[..self.stored_time.len().saturating_sub(8)], &now.to_be_bytes()].concat()
        } else {
            String::from_utf8_lossy(&self.stored_time)
                .replace(&self.last_accessed.to_string(), &now.to_string())
                .into()
        }
    }
}

fn parse_scalar_attribute(field: &[u8], stored: &[u8]) -> Option<(String, String)> {
    let name = str::from_utf8(field.strip_prefix(b"sessionAttr:")?).ok()?;
    if name.starts_with("SPRING_SECURITY_") || name.starts_with("org.springframework.") {
        return None;
    }
    let text = match deserialize_value(stored)? {
        Value::String(text) => json::quote_string(&text),
        scalar @ (Value::Number(_) | Value::Bool(_)) => scalar.to_string(),
        _ => return None,
    };
    Some((json::quote_string(name), text))
}
