//! The page cache's statements. `store/redis/lua/pages.lua` applies the same rules.

use bytes::Bytes;
use rusqlite::Connection;

use super::sql::{execute, query_rows, query_value};
use crate::clock::Millis;
use crate::config::PageLimits;
use crate::store::pages::{
    EVICTION_SAMPLE_SIZE, MAX_PURGES, MAX_RECORDS_PER_PAGE, MAX_SCHEDULED, PAGE_OVERHEAD,
    compute_decayed_views,
};
use crate::store::{PageLookup, PageWrite, Purge, StoreResult};

pub fn list_top_pages(
    db: &Connection,
    count: usize,
    now: Millis,
    limits: &PageLimits,
) -> StoreResult<Vec<(String, f64)>> {
    let query = "SELECT name, score FROM page_views ORDER BY score DESC, name DESC LIMIT ?";
    query_rows(db, query, [count], |row| Ok((row.get(0)?, compute_decayed_views(row.get(1)?, now, limits))))
}

pub fn get_page(
    db: &Connection,
    name: &str,
    variants: &[&str],
    limits: &PageLimits,
) -> StoreResult<PageLookup> {
    let query = "SELECT record FROM pages WHERE name = ? AND variant = ?";
    let get_record =
        |variant: &&str| Ok(query_value::<Vec<u8>>(db, query, [name, variant])?.map(Bytes::from));
    Ok(PageLookup {
        purge_sequence: get_purge_sequence(db)?,
        is_admitted: is_admitted(db, name, limits)?,
        records: variants.iter().map(get_record).collect::<StoreResult<_>>()?,
    })
}

pub fn acquire_lease(db: &Connection, name: &str, duration: Millis, now: Millis) -> StoreResult<Millis> {
    execute(db, "DELETE FROM page_leases WHERE ends <= ? OR (name = ? AND ?)", (now, name, duration == 0))?;
    let expires_at = query_value::<Millis>(db, "SELECT ends FROM page_leases WHERE name = ?", [name])?;
    if expires_at.is_none() && duration > 0 {
        execute(db, "INSERT INTO page_leases VALUES (?, ?)", (name, now + duration))?;
    }
    Ok(expires_at.map_or(0, |expires_at| expires_at - now))
}

pub fn list_pages(db: &Connection) -> StoreResult<Vec<String>> {
    query_rows(db, "SELECT DISTINCT name FROM pages", [], |row| row.get(0))
}

pub fn delete_pages(db: &Connection, names: &[String]) -> StoreResult<usize> {
    let delete_page = |name: &String| {
        let was_stored = execute(db, "DELETE FROM pages WHERE name = ?", [name])? > 0;
        Ok(usize::from(was_stored || get_score(db, name)?.is_some()))
    };
    names.iter().map(delete_page).sum()
}

pub fn publish_purge(db: &Connection, purge: &Purge) -> StoreResult<()> {
    execute(db, "INSERT INTO page_purges (purge) VALUES (?)", [&purge.0])?;
    execute(db, "DELETE FROM page_purges WHERE number <= last_insert_rowid() - ?", [MAX_PURGES]).map(drop)
}

pub fn trim_purges(db: &Connection, up_to: u64) -> StoreResult<()> {
    execute(
        db,
        "DELETE FROM page_purges WHERE number <= ? AND number < ?",
        [up_to, get_purge_sequence(db)?],
    )?;
    // The last row holds the latest sequence number. A proxy that has missed it must drop all its pages.
    execute(db, "UPDATE page_purges SET purge = '^/' WHERE number <= ? AND purge != '^/'", [up_to]).map(drop)
}

pub fn set_refresh_interval(db: &Connection, url: &str, interval: Millis) -> StoreResult<()> {
    execute(db, "DELETE FROM page_schedule WHERE url = ?", [url])?;
    let insert =
        "INSERT INTO page_schedule SELECT ?1, ?2 WHERE ?2 AND (SELECT count(*) FROM page_schedule) < ?3";
    execute(db, insert, (url, interval, MAX_SCHEDULED)).map(drop)
}

pub fn list_schedule(db: &Connection) -> StoreResult<Vec<(String, Millis)>> {
    query_rows(db, "SELECT url, interval FROM page_schedule", [], |row| row.try_into())
}

pub fn count_views(
    db: &Connection,
    views: &[(String, u32)],
    now: Millis,
    limits: &PageLimits,
) -> StoreResult<()> {
    for (name, count) in views {
        let views = f64::from(*count)
            + get_score(db, name)?.map_or(0.0, |old_score| compute_decayed_views(old_score, now, limits));
        let score = now as f64 + limits.half_life as f64 * views.log2();
        let upsert = "INSERT INTO page_views VALUES (?1, ?2) ON CONFLICT DO UPDATE SET score = ?2";
        execute(db, upsert, (name, score))?;
    }
    let trim = "DELETE FROM page_views WHERE rowid IN (SELECT rowid FROM page_views ORDER BY score, name
                LIMIT (SELECT iif(ranked > ?1, min(ranked - ?1 * 9 / 10, 10000), 0) FROM page_totals))";
    execute(db, trim, [limits.get_max_ranked_count()])?;
    let update_lowest =
        "UPDATE page_totals SET lowest = (SELECT score FROM page_views ORDER BY score DESC LIMIT 1 OFFSET ?)";
    execute(db, update_lowest, [limits.max_admitted_count - 1]).map(drop)
}

fn get_score(db: &Connection, name: &str) -> StoreResult<Option<f64>> {
    query_value(db, "SELECT score FROM page_views WHERE name = ?", [name])
}

fn is_admitted(db: &Connection, name: &str, limits: &PageLimits) -> StoreResult<bool> {
    let query =
        "SELECT iif(?1 IS NULL, ranked < ?2, ranked <= ?2 OR ?1 >= coalesce(lowest, 0)) FROM page_totals";
    Ok(query_value(db, query, (get_score(db, name)?, limits.max_admitted_count))?.unwrap_or_default())
}

fn get_purge_sequence(db: &Connection) -> StoreResult<u64> {
    Ok(query_value(db, "SELECT number FROM page_purges ORDER BY number DESC LIMIT 1", [])?.unwrap_or(0))
}

pub fn list_purges(db: &Connection, after: u64) -> StoreResult<(u64, Option<Vec<Purge>>)> {
    let latest = get_purge_sequence(db)?;
    let query = "SELECT purge FROM page_purges WHERE number > ? AND number <= ?";
    let purges = query_rows(db, query, [after, latest], |row| row.get(0).map(Purge))?;
    Ok((latest, (after + purges.len() as u64 == latest).then_some(purges)))
}

pub fn put_page(db: &Connection, page: &PageWrite, now: Millis, limits: &PageLimits) -> StoreResult<bool> {
    let PageWrite { name, records, is_scheduled, .. } = page;
    let (_, newer_purges) = list_purges(db, page.purge_sequence)?;
    let is_purged = newer_purges.is_none_or(|purges| purges.iter().any(|purge| purge.matches_page(name)));
    if is_purged || !(*is_scheduled || is_admitted(db, name, limits)?) {
        return Ok(false);
    }
    if !is_scheduled {
        // Rank the page now, with almost no views, so that no other page is admitted to its rank.
        let score = now as f64 - 20.0 * limits.half_life as f64;
        execute(db, "INSERT OR IGNORE INTO page_views VALUES (?, ?)", (name, score))?;
    }
    for (variant, _) in records {
        execute(db, "DELETE FROM pages WHERE name = ? AND variant = ?", [name, variant])?;
    }
    let get_size = |record: &Bytes| name.len() + record.len() + PAGE_OVERHEAD;
    let score = get_score(db, name)?.filter(|_| !is_scheduled).unwrap_or(f64::MAX);
    if !evict_pages(db, records.iter().map(|(_, record)| get_size(record)).sum(), score, now, limits)? {
        return Ok(false);
    }
    for (variant, record) in records {
        let row = (name, variant, now + page.ttl, get_size(record), &record[..]);
        execute(db, "INSERT INTO pages VALUES (?, ?, ?, ?, ?)", row)?;
    }
    let trim = "DELETE FROM pages WHERE rowid IN (
                    SELECT rowid FROM pages WHERE name = ? ORDER BY variant = '*' DESC, rowid DESC LIMIT -1 OFFSET ?)";
    execute(db, trim, (name, MAX_RECORDS_PER_PAGE)).map(|_| true)
}

/// Evicts pages with fewer views than `score` until `size` more bytes fit.
fn evict_pages(
    db: &Connection,
    size: usize,
    score: f64,
    now: Millis,
    limits: &PageLimits,
) -> StoreResult<bool> {
    let expire = "DELETE FROM pages WHERE rowid IN (SELECT rowid FROM pages WHERE ends <= ? LIMIT 16)";
    execute(db, expire, [now])?;
    let evict = "DELETE FROM pages WHERE name = (
        SELECT name FROM (
            SELECT name FROM pages WHERE variant != '*' AND rowid >= (
                (SELECT min(rowid) FROM pages) * ?1 + (SELECT max(rowid) - ?2 FROM pages) * (1 - ?1))
            ORDER BY rowid LIMIT ?2)
        LEFT JOIN page_views USING (name) WHERE coalesce(score, 0) < ?3 ORDER BY score LIMIT 1)";
    while query_value(db, "SELECT bytes + ? > ? FROM page_totals", (size, limits.store_size))? == Some(true) {
        if execute(db, evict, (rand::random::<f64>(), EVICTION_SAMPLE_SIZE, score))? == 0 {
            return Ok(false);
        }
    }
    Ok(true)
}
