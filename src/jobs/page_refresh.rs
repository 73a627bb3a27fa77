//! Fetches the scheduled pages. The proxy that acquires a page's lease refreshes it for that interval.

use std::collections::HashMap;
use std::error::Error;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, header};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::sleep;

use crate::clock::{Millis, get_unix_millis};
use crate::config::{Config, PageUrl};
use crate::page_cache::{
    Fetch, FetchResult, FetchTarget, PageCache, RECORD_VERSION, build_internal_request, is_encoded,
};
use crate::runtime::{RuntimeState, SharedRuntime};
use crate::session::headers::equals_folded;
use crate::store::{PageStore, PageWrite, Purge, SCHEDULED_RECORD, StoreResult, build_page_name};
use crate::telemetry::{METRICS, throttled};

const SCHEDULE_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A page stays fresh for two intervals plus this, so that it survives one slow or failed refresh.
const GRACE_PERIOD: Millis = 5000;
/// Bounds the time until a purged page is fetched again.
const MAX_CHECK_INTERVAL: Millis = 1000;
/// How long the proxy that starts a refresh has to write `ATTEMPT_RECORD`.
const START_LEASE_DURATION: Millis = 300;
/// Exists if a refresh has been attempted since the page's last purge.
const ATTEMPT_RECORD: &str = "scheduled";

/// Keeps one task running for each URL that the config or the admin API schedules.
pub async fn supervise_refresh_jobs(cache: Rc<PageCache>, runtime: SharedRuntime) {
    let (mut tasks, mut stored_schedule) = (HashMap::<(PageUrl, Millis), AbortHandle>::new(), Vec::new());
    loop {
        let config = runtime.load().config.clone();
        if config.cache.is_enabled {
            stored_schedule = cache.get_store().list_schedule().await.unwrap_or(stored_schedule);
        }
        let stored_urls =
            stored_schedule.iter().filter_map(|(url, interval)| Some((PageUrl::parse(url).ok()?, *interval)));
        let mut scheduled_urls: HashMap<_, _> = stored_urls.chain(config.cache.refresh.clone()).collect();
        // Proxies with other routes may share the store.
        scheduled_urls.retain(|url, _| url.find_cached_route(&config.route_table).is_ok());
        tasks
            .extract_if(|(url, interval), _| scheduled_urls.get(url) != Some(interval))
            .for_each(|(_, task)| task.abort());
        for (url, interval) in scheduled_urls {
            tasks.entry((url.clone(), interval)).or_insert_with(|| {
                let job = RefreshJob {
                    cache: cache.clone(),
                    page_name: build_page_name(&url.host, &url.target),
                    url,
                    interval,
                };
                spawn_local(job.run_refresh_loop(runtime.clone())).abort_handle()
            });
        }
        sleep(SCHEDULE_POLL_INTERVAL).await;
    }
}

struct RefreshJob {
    cache: Rc<PageCache>,
    url: PageUrl,
    page_name: String,
    interval: Millis,
}

impl RefreshJob {
    async fn run_refresh_loop(self, runtime: SharedRuntime) {
        loop {
            let started_at = get_unix_millis();
            // The expiry job logs a store outage.
            let due_in = self.refresh_if_due(&runtime.load_full()).await.unwrap_or(MAX_CHECK_INTERVAL);
            let next_check_at = started_at + due_in.min(MAX_CHECK_INTERVAL);
            sleep(Duration::from_millis(next_check_at.saturating_sub(get_unix_millis()))).await;
        }
    }

    /// Refreshes the page if it is due or was purged, and returns the time until it is due.
    async fn refresh_if_due(&self, runtime: &RuntimeState) -> StoreResult<Millis> {
        let (store, config, name) = (self.cache.get_store(), &runtime.config, &self.page_name);
        // A proxy with another record version writes no page that this one can use, so it has its own lease.
        let interval_lease = format!("turn:{RECORD_VERSION}:{}:{name}", self.interval);
        let due_in = store.acquire_lease(&interval_lease, self.interval).await?;
        let stored = store.get_page(name, &[ATTEMPT_RECORD], &config.cache.limits).await?;
        let is_due = due_in == 0 || stored.records.iter().all(Option::is_none);
        if is_due
            && self.is_still_scheduled(config).await?
            && store.acquire_lease(&format!("refresh:{name}"), START_LEASE_DURATION).await? == 0
        {
            self.store_record(config, ATTEMPT_RECORD, "1".into(), 0, stored.purge_sequence).await?;
            let result = self.refresh_page(runtime, stored.purge_sequence).await;
            METRICS
                .page_refreshes
                .with_label_values(&[if result.is_ok() { "stored" } else { "failed" }])
                .inc();
            if let Err(cause) = result {
                let page = name.split('?').next();
                throttled!(warn, page, cause = cause.to_string(), "could not refresh a page");
            }
        }
        Ok(if due_in == 0 { self.interval } else { due_in })
    }

    /// A page that has just been unscheduled must not be fetched again after its purge.
    async fn is_still_scheduled(&self, config: &Config) -> StoreResult<bool> {
        Ok(config.cache.schedules_url(&self.url) || self.cache.get_store().is_scheduled(&self.url).await?)
    }

    fn get_lifetime(&self) -> Millis {
        2 * self.interval + GRACE_PERIOD
    }

    async fn refresh_page(&self, runtime: &RuntimeState, purge_sequence: u64) -> Result<(), Box<dyn Error>> {
        let config = &runtime.config;
        let route = self.url.find_cached_route(&config.route_table)?;
        let (route_cache, upstream) =
            (route.cache.as_ref().ok_or("the page's route has no cache")?, runtime.get_upstream(route));
        let builder = Request::get(&self.url.target).header(header::HOST, &self.url.host);
        let (head, ()) = builder.header(header::USER_AGENT, "sessiongate-refresh").body(())?.into_parts();
        let request = build_internal_request(head, self.url.is_https, route, upstream)?;
        let target = FetchTarget { config, route_cache, upstream, client: Ipv4Addr::LOCALHOST.into() };
        let mut fetch = Fetch::new(&self.cache, &target, request);
        fetch.is_scheduled = true;
        let mut page = match fetch.fetch_page(None).await? {
            Some(FetchResult::Page(page, _)) if is_encoded(&page.headers) => {
                Err("the response has a Content-Encoding, which not every client accepts".into())
            }
            Some(FetchResult::Page(page, status)) if status.is_success() => Ok(page),
            Some(FetchResult::Page(_, status)) => Err(format!("status {status}")),
            Some(FetchResult::Uncacheable(response)) if !response.status().is_success() => {
                Err(format!("status {}", response.status()))
            }
            _ => Err("the response forbids storing, is too large, sets a cookie or changes a session".into()),
        }?;
        let meta = &mut page.meta;
        meta.fresh_until = get_unix_millis() + self.get_lifetime();
        meta.stale_while_revalidate_until = meta.fresh_until;
        meta.stale_if_error_until = meta.fresh_until + route_cache.stale_if_error;
        // It was fetched without compression, which every client accepts.
        meta.vary.retain(|name| !equals_folded(name, header::ACCEPT_ENCODING.as_str()));
        if !self
            .store_record(
                config,
                SCHEDULED_RECORD,
                page.to_record(),
                route_cache.stale_if_error,
                purge_sequence,
            )
            .await?
        {
            return Err("the page was purged during the fetch, or does not fit in cache.store_size".into());
        }
        Ok(self.cache.get_store().publish_purge(&Purge::for_page(&self.page_name)).await?)
    }

    async fn store_record(
        &self,
        config: &Config,
        record_name: &str,
        record: Bytes,
        extra_ttl: Millis,
        purge_sequence: u64,
    ) -> StoreResult<bool> {
        let write = PageWrite {
            name: self.page_name.clone(),
            records: vec![(record_name.into(), record)],
            ttl: self.get_lifetime() + extra_ttl,
            purge_sequence,
            is_scheduled: true,
        };
        self.cache.get_store().put_page(&write, &config.cache.limits).await
    }
}
