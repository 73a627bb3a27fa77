//! Parses caching directives strictly: a response with an ambiguous directive is not stored.

use http::header::CACHE_CONTROL;
use http::{HeaderMap, StatusCode};

use crate::http_headers::{overrides_cache_control, split_directives};
use crate::session::headers::equals_folded;

/// Larger numbers of seconds saturate here, so that they still fit in milliseconds.
const MAX_SECONDS: u64 = 1 << 40;

/// What a response's headers allow together. Durations are in seconds.
#[derive(Default)]
pub struct Directives {
    pub max_age: Option<u64>,
    pub s_maxage: Option<u64>,
    pub stale_while_revalidate: Option<u64>,
    pub stale_if_error: Option<u64>,
    pub no_cache: bool,
    pub must_revalidate: bool,
    /// The shortest lifetime in the headers for other caches, such as `Surrogate-Control`.
    pub max_lifetime: Option<u64>,
    no_store: bool,
    must_understand: bool,
}

impl Directives {
    /// `None` if any header forbids storing, is malformed or contradicts itself.
    pub fn parse(status: StatusCode, headers: &HeaderMap, now_seconds: u64) -> Option<Self> {
        let (mut standard, mut cdn, mut lifetimes) = (Self::default(), Self::default(), Vec::new());
        for (name, value) in headers {
            if equals_folded(name.as_str(), CACHE_CONTROL.as_str()) {
                standard.add_line(value.to_str().ok()?)?;
            } else if name == "cdn-cache-control" {
                cdn.add_line(value.to_str().ok()?)?;
            } else if equals_folded(name.as_str(), "x-accel-expires") {
                lifetimes.push(parse_accel_expires(value.to_str().ok()?, now_seconds)?);
            } else if overrides_cache_control(name) {
                let mut vendor = Self::default();
                vendor.add_line(value.to_str().ok()?)?;
                lifetimes.extend((vendor.no_cache || vendor.no_store).then_some(0).or(vendor.get_lifetime()));
                lifetimes.extend(vendor.max_lifetime);
            }
        }
        let max_lifetime = lifetimes.into_iter().min();
        // RFC 9111 5.2.2.3: beside `must-understand`, `no-store` is only for caches that do not know `status`.
        let is_forbidden = match standard.must_understand {
            true => {
                status.canonical_reason().is_none()
                    || (standard.no_store && standard.get_lifetime().is_none())
            }
            false => standard.no_store,
        };
        if is_forbidden || cdn.no_store || cdn.no_cache || max_lifetime == Some(0) {
            return None;
        }
        // RFC 9213 lets `CDN-Cache-Control` replace the lifetime. A restriction in either header holds.
        let lifetime_source = if cdn.get_lifetime().is_some() { &cdn } else { &standard };
        Some(Self {
            max_age: lifetime_source.max_age,
            s_maxage: lifetime_source.s_maxage,
            stale_while_revalidate: cdn.stale_while_revalidate.or(standard.stale_while_revalidate),
            stale_if_error: cdn.stale_if_error.or(standard.stale_if_error),
            must_revalidate: cdn.must_revalidate || standard.must_revalidate,
            max_lifetime,
            ..standard
        })
    }

    pub fn get_lifetime(&self) -> Option<u64> {
        self.s_maxage.or(self.max_age)
    }

    fn add_line(&mut self, line: &str) -> Option<()> {
        split_directives(line.as_bytes()).try_for_each(|directive| self.add_directive(directive))
    }

    fn add_directive(&mut self, directive: &[u8]) -> Option<()> {
        let (name, argument) = parse_directive(str::from_utf8(directive).ok()?)?;
        let set_seconds = |field: &mut Option<u64>| {
            let seconds = parse_seconds(argument.as_bytes())?;
            (*field.get_or_insert(seconds) == seconds).then_some(())
        };
        match name.to_ascii_lowercase().as_str() {
            // The last two are from `Surrogate-Control` and `Edge-Control`.
            "private" | "no-store-remote" | "bypass-cache" => return None,
            "no-store" => self.no_store = true,
            "must-understand" => self.must_understand = true,
            "no-cache" => self.no_cache = true,
            "must-revalidate" | "proxy-revalidate" => self.must_revalidate = true,
            "max-age" => set_seconds(&mut self.max_age)?,
            "s-maxage" => set_seconds(&mut self.s_maxage)?,
            "stale-while-revalidate" => set_seconds(&mut self.stale_while_revalidate)?,
            "stale-if-error" => set_seconds(&mut self.stale_if_error)?,
            // `Edge-Control` has units, as in `cache-maxage=10m`.
            "cache-maxage" => {
                let parse_with_unit = || Some(humantime::parse_duration(argument).ok()?.as_secs());
                self.max_lifetime = Some(parse_seconds(argument.as_bytes()).or_else(parse_with_unit)?);
            }
            _ => {}
        }
        Some(())
    }
}

/// `token [ "=" ( token / quoted-string ) ]`. An escape is refused, since parsers differ on it.
fn parse_directive(directive: &str) -> Option<(&str, &str)> {
    let is_token = |text: &str| {
        !text.is_empty()
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
    };
    let Some((name, argument)) = directive.split_once('=') else {
        return is_token(directive).then_some((directive, ""));
    };
    let argument = match argument.strip_prefix('"') {
        Some(quoted) => quoted.strip_suffix('"').filter(|text| !text.contains(['"', '\\']))?,
        None => is_token(argument).then_some(argument)?,
    };
    is_token(name).then_some((name, argument))
}

/// nginx takes seconds, or `@` and a Unix time.
fn parse_accel_expires(value: &str, now_seconds: u64) -> Option<u64> {
    match value.strip_prefix('@') {
        Some(time) => Some(parse_seconds(time.as_bytes())?.saturating_sub(now_seconds)),
        None => parse_seconds(value.as_bytes()),
    }
}

/// RFC 9111's `delta-seconds`: digits only, and an overflow saturates.
pub fn parse_seconds(digits: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(digits).ok()?;
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| digits.parse().unwrap_or(MAX_SECONDS).min(MAX_SECONDS))
}
