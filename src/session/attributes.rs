//! A session's attributes, and what set, add and push do to them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Policy, WriteError, WriteErrorKind};

/// The largest integer that JavaScript represents exactly.
const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// In the order in which a commit applies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteOperation {
    Set,
    Add,
    Push,
}

impl WriteOperation {
    pub fn header_name(self) -> &'static str {
        match self {
            Self::Set => "X-Session-Set",
            Self::Add => "X-Session-Add",
            Self::Push => "X-Session-Push",
        }
    }
}

/// One change to one attribute. The name and the value are both canonical JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttributeWrite {
    pub operation: WriteOperation,
    pub name: String,
    pub value: String,
}

impl AttributeWrite {
    pub fn to_error(&self, kind: WriteErrorKind) -> WriteError {
        WriteError { header: self.operation.header_name(), attribute: Some(self.name.clone()), kind }
    }

    /// The attribute's value after this write. A list is truncated to `remaining_bytes`.
    fn compute_value(
        &self,
        old: Option<&str>,
        remaining_bytes: usize,
        policy: &Policy,
    ) -> Result<String, WriteErrorKind> {
        match self.operation {
            WriteOperation::Set => Ok(self.value.clone()),
            WriteOperation::Add => {
                let sum = parse_integer(old.unwrap_or("0"))? + parse_integer(&self.value)?;
                check_range(sum).map(|sum| sum.to_string())
            }
            WriteOperation::Push => {
                let items: Vec<&RawValue> =
                    serde_json::from_str(old.unwrap_or("[]")).map_err(|_| WriteErrorKind::NotAList)?;
                let others = items.iter().map(|item| item.get());
                let others = others.filter(|item| *item != self.value);
                let mut list = format!("[{}", self.value);
                for item in others.take(policy.max_list_length - 1) {
                    if list.len() + item.len() + 2 > remaining_bytes {
                        break;
                    }
                    list.extend([",", item]);
                }
                Ok(list + "]")
            }
        }
    }
}

pub(super) fn parse_integer(json: &str) -> Result<i64, WriteErrorKind> {
    if !json.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'-')) {
        return Err(WriteErrorKind::NotAnInteger);
    }
    check_range(json.parse().map_err(|_| WriteErrorKind::OutOfRange)?)
}

fn check_range(number: i64) -> Result<i64, WriteErrorKind> {
    let is_in_range = number.unsigned_abs() <= MAX_SAFE_INTEGER;
    is_in_range.then_some(number).ok_or(WriteErrorKind::OutOfRange)
}

/// One canonical JSON object, ready to be sent as `X-Session-Data`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes(Option<Arc<[u8]>>);

const EMPTY: &[u8] = b"{}";

impl Attributes {
    /// Wraps stored output of [`Attributes::as_json`]. `None` if it is not a valid header value.
    pub fn from_json(json: impl AsRef<[u8]>) -> Option<Self> {
        let json = json.as_ref();
        // Without an early exit, the bytes are checked in vector instructions.
        let is_header_value =
            json.iter().fold(true, |all, &byte| all & (!byte.is_ascii_control() | (byte == b'\t')));
        is_header_value.then(|| Self((json != EMPTY).then(|| json.into())))
    }

    /// Joins names and values that are canonical JSON already.
    pub fn from_fields<'a>(fields: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone) -> Option<Self> {
        let sizes = fields.clone().map(|(name, value)| get_field_size(name, value));
        let size = 1 + sizes.sum::<usize>();
        if size == 1 {
            return Some(Self::default());
        }
        let mut json = Vec::with_capacity(size);
        for (name, value) in fields {
            json.push(if json.is_empty() { b'{' } else { b',' });
            json.extend_from_slice(name);
            json.push(b':');
            json.extend_from_slice(value);
        }
        json.push(b'}');
        Self::from_json(json)
    }

    /// For names and values that are known to be canonical JSON.
    pub fn from_pairs<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> Self {
        Self::from_fields(pairs.map(|(name, value)| (name.as_bytes(), value.as_bytes())))
            .expect("canonical JSON is visible ASCII")
    }

    pub fn as_json(&self) -> &[u8] {
        self.0.as_deref().unwrap_or(EMPTY)
    }

    /// The JSON without a copy, unless it is the empty object.
    pub fn to_shared_json(&self) -> Option<Arc<[u8]>> {
        self.0.clone()
    }

    pub fn is_empty(&self) -> bool {
        self.as_json().len() <= EMPTY.len()
    }

    /// The length of the JSON, except that the empty object counts as 1. Each field then adds a
    /// fixed amount. Storage format 1 records this size.
    pub fn size(&self) -> usize {
        if self.is_empty() { 1 } else { self.as_json().len() }
    }

    /// The values by their unquoted names.
    pub fn parse_values(&self) -> BTreeMap<String, &RawValue> {
        serde_json::from_slice(self.as_json()).unwrap_or_default()
    }

    /// The names and values, both as canonical JSON.
    pub fn to_fields(&self) -> BTreeMap<String, String> {
        self.borrow_fields().into_iter().map(|(name, value)| (name.to_owned(), value.into_owned())).collect()
    }

    fn borrow_fields(&self) -> BTreeMap<&str, Cow<'_, str>> {
        serde_json::Deserializer::from_slice(self.as_json())
            .deserialize_map(FieldsVisitor)
            .unwrap_or_default()
    }

    /// Applies `writes` atomically, and returns the new attributes.
    pub fn apply_writes(&self, writes: &[AttributeWrite], policy: &Policy) -> Result<Self, WriteError> {
        if writes.is_empty() {
            return Ok(self.clone());
        }
        let mut fields = self.borrow_fields();
        let mut size = self.size();
        let mut first_too_large = None;
        for write in writes {
            let name = write.name.as_bytes();
            let old = fields.remove(&*write.name);
            let size_before = size;
            size -= old.as_ref().map_or(0, |old| get_field_size(name, old.as_bytes()));
            let remaining_bytes = policy.max_data_size.saturating_sub(size + get_field_size(name, b""));
            let new = write.compute_value(old.as_deref(), remaining_bytes, policy);
            let new = new.map_err(|kind| write.to_error(kind))?;
            if new != "null" {
                size += get_field_size(name, new.as_bytes());
                fields.insert(&write.name, new.into());
            }
            if size > policy.max_data_size.max(size_before) {
                first_too_large.get_or_insert(write);
            }
        }
        // A session that is over a lowered limit may still shrink.
        match first_too_large {
            Some(write) if size > policy.max_data_size.max(self.size()) => {
                Err(write.to_error(WriteErrorKind::TooLarge))
            }
            _ => Ok(Self::from_pairs(fields.iter().map(|(name, value)| (*name, &**value)))),
        }
    }
}

/// Borrows the names as JSON text too, which no map type's own visitor does.
struct FieldsVisitor;

impl<'a> Visitor<'a> for FieldsVisitor {
    type Value = BTreeMap<&'a str, Cow<'a, str>>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut fields = BTreeMap::new();
        while let Some((name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            fields.insert(name.get(), value.get().into());
        }
        Ok(fields)
    }
}

/// A field takes a colon and a comma or brace besides its name and value.
pub(super) fn get_field_size(name: &[u8], value: &[u8]) -> usize {
    name.len() + value.len() + 2
}
