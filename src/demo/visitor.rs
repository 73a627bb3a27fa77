//! Reads a visitor's session from the request headers that the proxy sets.

use std::collections::BTreeMap;
use std::convert::Infallible;

use axum::extract::FromRequestParts;
use http::header;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::catalog::{Product, find_product};
use crate::session::headers::{DATA, USER};

pub struct Visitor {
    pub user: Option<String>,
    attributes: BTreeMap<String, Value>,
    pub accepts_html: bool,
}

impl<S: Sync> FromRequestParts<S> for Visitor {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let get_header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        Ok(Self {
            user: get_header(USER).map(|user| percent_decode_str(user).decode_utf8_lossy().into()),
            attributes: get_header(DATA).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
            accepts_html: get_header(header::ACCEPT).is_some_and(|accept| accept.contains("text/html")),
        })
    }
}

impl Visitor {
    /// Each item is a separate attribute, so that concurrent requests cannot overwrite each other's.
    pub fn list_cart_items(&self) -> impl Iterator<Item = (&str, i64)> {
        self.attributes
            .iter()
            .filter_map(|(name, count)| Some((name.strip_prefix("cart.")?, count.as_i64()?)))
    }

    pub fn list_viewed_products(&self) -> impl Iterator<Item = &'static Product> {
        let skus = self.attributes.get("viewed").and_then(Value::as_array).into_iter().flatten();
        skus.filter_map(|sku| find_product(sku.as_str()?))
    }
}
