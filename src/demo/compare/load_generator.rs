//! Simulated shoppers. Each stores cookies like a browser, and counts its acknowledged writes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use axum::BoxError;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, Request, Response, header, request};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;

use crate::demo::catalog::PRODUCTS;
use crate::http_client::HttpClient;

const MAX_CONCURRENT_SHOPPERS: usize = 4;

pub struct LoadGenerator {
    client: HttpClient,
    pub shoppers: Vec<Shopper>,
    pub stats: RefCell<TrafficStats>,
}

#[derive(Default)]
pub struct TrafficStats {
    pub latencies: Vec<Duration>,
    pub byte_count: usize,
    pub error_count: usize,
    pub views_by_backend: BTreeMap<String, usize>,
}

pub struct Shopper {
    pub name: String,
    pub address: Cell<Ipv4Addr>,
    pub cookies: RefCell<BTreeMap<String, String>>,
    /// The number of additions to the cart that the shop acknowledged.
    pub added_count: Cell<i64>,
    rng: RefCell<StdRng>,
}

/// The JSON form of a shop page.
#[derive(Deserialize)]
pub struct PageSummary {
    backend: String,
    pub user: Option<String>,
    pub cart: BTreeMap<String, i64>,
}

impl LoadGenerator {
    pub fn new(proxy_address: SocketAddr, shopper_count: usize, seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let shoppers = (0..shopper_count).map(|index| Shopper::new(index, rng.random())).collect();
        Self { client: HttpClient::new(proxy_address, None), shoppers, stats: RefCell::default() }
    }

    /// Runs `action` for each shopper, and returns the results in the order of `shoppers`.
    pub async fn map_shoppers<T>(
        &self,
        action: impl AsyncFn(&Shopper) -> Result<T, BoxError>,
    ) -> Result<Vec<T>, BoxError> {
        let actions = stream::iter(&self.shoppers).map(|shopper| action(shopper));
        actions.buffered(MAX_CONCURRENT_SHOPPERS).try_collect().await
    }

    pub async fn get_page(&self, shopper: &Shopper, path: &str) -> Result<PageSummary, BoxError> {
        let response = self.send_request(shopper, Request::get(path), String::new()).await?;
        let page: PageSummary = serde_json::from_slice(response.body())
            .map_err(|_| format!("unexpected response to GET {path}: status {}", response.status()))?;
        *self.stats.borrow_mut().views_by_backend.entry(page.backend.clone()).or_default() += 1;
        Ok(page)
    }

    pub async fn view_product(&self, shopper: &Shopper) -> Result<(), BoxError> {
        self.get_page(shopper, &format!("/products/{}", shopper.choose_sku())).await.map(drop)
    }

    /// Each `variant` is a separate line in the cart.
    pub async fn add_to_cart(&self, shopper: &Shopper, variant: Option<usize>) -> Result<(), BoxError> {
        let variant = variant.map(|variant| format!("&variant={variant}")).unwrap_or_default();
        let form = format!("sku={}{variant}", shopper.choose_sku());
        let is_added = self.submit_form(shopper, "/cart/add", form).await?;
        shopper.added_count.update(|count| count + i64::from(is_added));
        Ok(())
    }

    /// Returns whether the shop accepted `form`.
    pub async fn submit_form(&self, shopper: &Shopper, path: &str, form: String) -> Result<bool, BoxError> {
        let is_accepted =
            self.send_request(shopper, Request::post(path), form).await?.status().is_redirection();
        self.stats.borrow_mut().error_count += usize::from(!is_accepted);
        Ok(is_accepted)
    }

    async fn send_request(
        &self,
        shopper: &Shopper,
        request: request::Builder,
        form: String,
    ) -> Result<Response<Bytes>, BoxError> {
        let cookie_pairs: Vec<_> =
            shopper.cookies.borrow().iter().map(|(name, value)| format!("{name}={value}")).collect();
        let request = request
            .header(header::HOST, "shop.test")
            .header(header::COOKIE, cookie_pairs.join("; "))
            .header("x-forwarded-for", shopper.address.get().to_string())
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(form)?;
        let request_size = request.uri().path().len() + count_bytes(request.headers()) + request.body().len();
        let started_at = Instant::now();
        let response = self.client.send_buffered(request).await?;
        let mut stats = self.stats.borrow_mut();
        stats.latencies.push(started_at.elapsed());
        stats.byte_count += request_size + count_bytes(response.headers()) + response.body().len();
        let mut cookies = shopper.cookies.borrow_mut();
        for set_cookie in response.headers().get_all(header::SET_COOKIE) {
            let cookie = cookie::Cookie::parse(set_cookie.to_str()?)?;
            cookies.insert(cookie.name().into(), cookie.value().into());
        }
        cookies.retain(|_, value| !value.is_empty());
        Ok(response)
    }
}

impl Shopper {
    fn new(index: usize, seed: u64) -> Self {
        let shopper = Self {
            name: format!("shopper-{index}"),
            address: Ipv4Addr::UNSPECIFIED.into(),
            cookies: RefCell::default(),
            added_count: 0.into(),
            rng: StdRng::seed_from_u64(seed).into(),
        };
        shopper.randomize_address();
        shopper
    }

    pub fn randomize_address(&self) {
        let [a, b, c]: [u8; 3] = self.rng.borrow_mut().random();
        self.address.set(Ipv4Addr::new(10, a, b, c));
    }

    fn choose_sku(&self) -> &'static str {
        PRODUCTS[self.rng.borrow_mut().random_range(0..PRODUCTS.len())].sku
    }
}

fn count_bytes(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len()).sum()
}
