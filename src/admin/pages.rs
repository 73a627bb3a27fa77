//! `/v1/pages`: the ranking, purges and the schedule of the page cache.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::auth::AdminAuth;
use super::input::{JsonBody, QueryParameters};
use super::problem::{ApiResult, Problem};
use super::state::AdminState;
use crate::api_types::{PageRanking, PurgeResult, RankedPage, RefreshSchedule, ScheduledPage};
use crate::clock::Millis;
use crate::config::{MIN_REFRESH_INTERVAL, PageUrl};
use crate::page_cache::purge_pages;
use crate::session::Policy;
use crate::store::{MAX_SCHEDULED, PageStore, Purge, StoreBackend};

const MAX_LIMIT: usize = 10_000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct TopPagesQuery {
    #[param(minimum = 1, maximum = 10_000, default = 100)]
    limit: Option<usize>,
}

/// Give one of the two, as a URL or as a path on any host.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct PurgeQuery {
    url: Option<String>,
    prefix: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Refresh)]
pub struct ScheduleInput {
    url: String,
    /// In seconds.
    #[schema(minimum = 0.5)]
    interval: f64,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct UnscheduleQuery {
    url: String,
}

/// List the most viewed pages
#[utoipa::path(get, path = "/v1/pages", operation_id = "top", params(TopPagesQuery), responses((status = 200, body = PageRanking)))]
pub async fn list_top_pages(
    _: AdminAuth,
    State(admin): State<Arc<AdminState>>,
    QueryParameters(query): QueryParameters<TopPagesQuery>,
) -> ApiResult<Json<PageRanking>> {
    let limit = Some(query.limit.unwrap_or(100)).filter(|limit| (1..=MAX_LIMIT).contains(limit));
    let limit = limit.ok_or_else(|| Problem::bad_request(format!("limit must be from 1 to {MAX_LIMIT}")))?;
    let limits = admin.get_config().cache.limits;
    let pages = require_page_store(&admin)?.list_top_pages(limit, &limits).await?.into_iter();
    Ok(Json(PageRanking {
        pages: pages.map(|(page, views)| RankedPage { page, views: (views * 10.0).round() / 10.0 }).collect(),
    }))
}

/// Purge a page, or all that start with a prefix, from every proxy
#[utoipa::path(delete, path = "/v1/pages", operation_id = "purge", params(PurgeQuery), responses((status = 200, body = PurgeResult)))]
pub async fn purge_url_or_prefix(
    _: AdminAuth,
    State(admin): State<Arc<AdminState>>,
    QueryParameters(query): QueryParameters<PurgeQuery>,
) -> ApiResult<Json<PurgeResult>> {
    let purges = match query {
        PurgeQuery { url: Some(url), prefix: None } => vec![Purge::for_url(&parse_url(&url)?)],
        PurgeQuery { url: None, prefix: Some(prefix) } => Purge::for_prefix(&parse_url(&prefix)?),
        _ => return Err(Problem::bad_request("give either url or prefix; prefix=/ purges everything")),
    };
    let memory = admin.runtime.load().memory_cache.clone();
    Ok(Json(PurgeResult { purged: purge_pages(require_page_store(&admin)?, &memory, &purges).await? }))
}

/// List the pages that are refreshed on a schedule
#[utoipa::path(get, path = "/v1/pages/refresh", operation_id = "schedule", responses((status = 200, body = RefreshSchedule)))]
pub async fn get_schedule(
    _: AdminAuth,
    State(admin): State<Arc<AdminState>>,
) -> ApiResult<Json<RefreshSchedule>> {
    let mut stored = require_page_store(&admin)?.list_schedule().await?;
    let configured = admin.get_config().cache.refresh.clone();
    let configured: Vec<_> =
        configured.into_iter().map(|(url, interval)| (url.to_string(), interval)).collect();
    stored.retain(|(url, _)| configured.iter().all(|(other, _)| other != url));
    stored.sort();
    let build_view = |from_config| {
        move |(url, interval)| ScheduledPage { url, interval: interval as f64 / 1000.0, from_config }
    };
    Ok(Json(RefreshSchedule {
        refresh: configured
            .into_iter()
            .map(build_view(true))
            .chain(stored.into_iter().map(build_view(false)))
            .collect(),
    }))
}

/// Refresh a page at an interval
#[utoipa::path(put, path = "/v1/pages/refresh", request_body = ScheduleInput, responses((status = 204)))]
pub async fn add_to_schedule(
    _: AdminAuth,
    State(admin): State<Arc<AdminState>>,
    JsonBody(input): JsonBody<ScheduleInput>,
) -> ApiResult<StatusCode> {
    let (url, interval) =
        (parse_url(&input.url)?, ((input.interval * 1000.0) as Millis).min(Policy::MAX_TIMEOUT));
    url.find_cached_route(&admin.get_config().route_table).map_err(Problem::bad_request)?;
    if interval < MIN_REFRESH_INTERVAL {
        return Err(Problem::bad_request("interval must be at least 0.5 seconds"));
    }
    if !update_schedule(&admin, &url, interval).await? {
        return Err(Problem::bad_request(format!("the schedule is full; it holds {MAX_SCHEDULED} pages")));
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Stop refreshing a page, and purge it
#[utoipa::path(delete, path = "/v1/pages/refresh", params(UnscheduleQuery), responses((status = 204)))]
pub async fn remove_from_schedule(
    _: AdminAuth,
    State(admin): State<Arc<AdminState>>,
    QueryParameters(UnscheduleQuery { url }): QueryParameters<UnscheduleQuery>,
) -> ApiResult<StatusCode> {
    let url = parse_url(&url)?;
    let was_scheduled = require_page_store(&admin)?.is_scheduled(&url).await?;
    update_schedule(&admin, &url, 0).await?;
    if !was_scheduled {
        return Err(Problem::new(StatusCode::NOT_FOUND, "the schedule does not have this URL"));
    }
    let memory = admin.runtime.load().memory_cache.clone();
    purge_pages(require_page_store(&admin)?, &memory, &[Purge::for_url(&url)]).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn require_page_store(admin: &AdminState) -> ApiResult<&StoreBackend> {
    Ok(&admin.require_database("pages")?.backend)
}

/// An `interval` of 0 removes `url`. Returns whether the schedule has it afterwards.
async fn update_schedule(admin: &AdminState, url: &PageUrl, interval: Millis) -> ApiResult<bool> {
    if admin.get_config().cache.schedules_url(url) {
        return Err(Problem::bad_request("the config schedules this URL; change it there"));
    }
    let url = url.to_string();
    let schedule = require_page_store(admin)?.update_schedule(Some((&url, interval))).await?;
    Ok(schedule.iter().any(|(stored, _)| *stored == url))
}

fn parse_url(url: &str) -> ApiResult<PageUrl> {
    PageUrl::parse(url).map_err(Problem::bad_request)
}
