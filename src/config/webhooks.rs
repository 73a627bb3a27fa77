//! `[[webhooks]]`.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::origin::{HttpUrl, parse_http_url};
use super::reader::{Field, ParseResult, Section};
use super::values::{parse_choice, read_secret_file};
use crate::session::EventKind;

#[derive(Clone)]
pub struct Webhook {
    pub url: HttpUrl,
    pub secret: Vec<u8>,
    /// All kinds, if it is empty.
    pub event_kinds: Vec<EventKind>,
}

impl Webhook {
    /// Proxies with the same webhook URL get the same name, and so share the job's lease.
    pub fn get_job_name(&self) -> String {
        let url = format!("{}{}", self.url.origin.address, self.url.target);
        format!("webhook-{}", &sha1_smol::Sha1::from(url).hexdigest()[..16])
    }
}

pub fn read_webhooks(root: &Section<'_>) -> Vec<Webhook> {
    let mut webhooks: Vec<Webhook> = Vec::new();
    for section in root.get_list("webhooks").iter().filter_map(Field::to_section) {
        let url = section.require("url", "\"https://shop.example.com/session-events\"", parse_http_url);
        let secret = section.require("secret_file", "\"webhook-secret\"", read_signing_secret);
        let event_kinds = section.parse_list("events", parse_choice(&EventKind::NAMES));
        let Some(webhook) = url.zip(secret).map(|(url, secret)| Webhook { url, secret, event_kinds }) else {
            continue;
        };
        if webhooks.iter().any(|other| other.get_job_name() == webhook.get_job_name()) {
            section.add_error("an earlier webhook has the same url; list all its events there");
        }
        webhooks.push(webhook);
    }
    webhooks
}

/// The libraries for Standard Webhooks write a secret as `whsec_` and base64.
fn read_signing_secret(field: &Field<'_>) -> ParseResult<Vec<u8>> {
    let secret = read_secret_file(field)?;
    match secret.strip_prefix("whsec_") {
        Some(encoded) => {
            BASE64_STANDARD.decode(encoded).map_err(|_| "the text after whsec_ must be base64".into())
        }
        None => Ok(secret.into()),
    }
}
