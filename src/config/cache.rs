//! `[cache]`.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use url::{Position, Url};

use super::reader::{ParseResult, Section};
use super::values::{parse_integer, parse_millis, parse_size};
use super::{Route, RouteTable};
use crate::clock::Millis;

pub const MAX_URL_SIZE: usize = 2048;
pub const MIN_REFRESH_INTERVAL: Millis = 500;

pub struct CacheSettings {
    /// Whether any route has a cache.
    pub is_enabled: bool,
    pub limits: PageLimits,
    /// For the whole process.
    pub memory_size: u64,
    pub refresh: Vec<(PageUrl, Millis)>,
}

#[derive(Clone, Copy, serde::Serialize)]
pub struct PageLimits {
    #[serde(rename = "top")]
    pub max_admitted_count: usize,
    pub half_life: Millis,
    pub store_size: u64,
    pub max_page_size: usize,
}

/// A page's URL, as given in the config or the admin API.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PageUrl {
    pub is_https: bool,
    /// With its port, unless that is the scheme's default. It is empty if only a path was given.
    pub host: String,
    pub target: String,
}

impl CacheSettings {
    pub fn schedules_url(&self, url: &PageUrl) -> bool {
        self.refresh.iter().any(|(scheduled, _)| scheduled == url)
    }
}

impl PageLimits {
    /// More pages than `top` are ranked, so that a page below the top can accumulate views.
    pub fn get_max_ranked_count(&self) -> usize {
        (5 * self.max_admitted_count).max(1000)
    }
}

impl PageUrl {
    /// Parses a URL, with or without a scheme, or a path. Escapes only the bytes that clients always escape.
    pub fn parse(text: &str) -> ParseResult<Self> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');
        const EXPECTED: &str =
            "expected a URL of up to 2 KiB, such as \"https://shop.example.com/offers.json\"";
        let text = text
            .trim()
            .split('#')
            .next()
            .filter(|text| (1..=MAX_URL_SIZE).contains(&text.len()))
            .ok_or(EXPECTED)?;
        let (scheme, rest) =
            text.split_once("://").filter(|(scheme, _)| !scheme.contains('/')).unwrap_or(("http", text));
        let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let url = Url::parse(&format!("{scheme}://{}", if authority.is_empty() { "any" } else { authority }));
        let url = url.ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or(EXPECTED)?;
        Ok(Self {
            is_https: url.scheme() == "https",
            host: if authority.is_empty() { "" } else { &url[Position::BeforeHost..Position::AfterPort] }
                .to_owned(),
            target: format!("/{}", utf8_percent_encode(target.strip_prefix('/').unwrap_or(target), ESCAPED)),
        })
    }

    /// The route through which it can be refreshed.
    pub fn find_cached_route<'a>(&self, route_table: &'a RouteTable) -> ParseResult<&'a Route> {
        let host = self.host.parse::<http::uri::Authority>();
        let host =
            host.map_err(|_| format!("add the host, as in \"https://shop.example.com{}\"", self.target))?;
        let path = self.target.split('?').next().unwrap_or_default();
        let route =
            route_table.find_route(host.host(), path.as_bytes()).filter(|route| route.cache.is_some());
        route.ok_or_else(|| "no route with a cache has this URL; add cache = {} to its route".into())
    }
}

impl fmt::Display for PageUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", if self.is_https { "https" } else { "http" }, self.host, self.target)
    }
}

pub fn read_cache(root: &Section<'_>, route_table: &RouteTable) -> CacheSettings {
    let cache = root.get_section("cache");
    let get_size = |key, default| cache.get(key, parse_size(1 << 20..=1 << 40)).unwrap_or(default);
    let settings = CacheSettings {
        is_enabled: route_table.routes().iter().any(|route| route.cache.is_some()),
        limits: PageLimits {
            max_admitted_count: cache.get("top", parse_integer(1..=200_000)).unwrap_or(10_000),
            half_life: cache.get("half_life", parse_millis).unwrap_or(3_600_000),
            store_size: get_size("store_size", 128 << 20),
            max_page_size: cache.get("max_page_size", parse_size(1..=16 << 20)).unwrap_or(1 << 20) as usize,
        },
        memory_size: get_size("memory_size", 128 << 20),
        refresh: cache
            .get_list("refresh")
            .iter()
            .filter_map(|field| read_refresh_entry(&field.to_section()?, route_table))
            .collect(),
    };
    if !settings.is_enabled && !cache.is_empty() {
        root.report.add_warning(cache.location, "[cache] has no effect until a route has cache = {}".into());
    }
    settings
}

fn read_refresh_entry(section: &Section<'_>, route_table: &RouteTable) -> Option<(PageUrl, Millis)> {
    let url = section.require("url", "\"https://shop.example.com/offers.json\"", |field| {
        PageUrl::parse(field.as_str()?).and_then(|url| url.find_cached_route(route_table).map(|_| url))
    });
    let interval = section.require("interval", "\"10s\"", |field| {
        let interval = Some(parse_millis(field)?).filter(|&interval| interval >= MIN_REFRESH_INTERVAL);
        interval.ok_or_else(|| format!("the minimum interval is \"{MIN_REFRESH_INTERVAL}ms\""))
    });
    url.zip(interval)
}
