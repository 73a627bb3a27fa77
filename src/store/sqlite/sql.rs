//! Runs statements through the connection's statement cache.

use rusqlite::types::FromSql;
use rusqlite::{Connection, OptionalExtension, Params, Row};

use crate::session::SessionId;
use crate::store::StoreResult;

/// SQLite's integers are signed.
pub const MAX_INTEGER: u64 = i64::MAX as u64;

/// Returns the number of changed rows.
pub fn execute(db: &Connection, sql: &str, params: impl Params) -> StoreResult<usize> {
    Ok(db.prepare_cached(sql)?.execute(params)?)
}

/// The first column of the only row, if there is one.
pub fn query_value<T: FromSql>(db: &Connection, sql: &str, params: impl Params) -> StoreResult<Option<T>> {
    Ok(db.prepare_cached(sql)?.query_one(params, |row| row.get(0)).optional()?)
}

pub fn query_rows<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    map_row: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> StoreResult<Vec<T>> {
    Ok(db.prepare_cached(sql)?.query_map(params, map_row)?.collect::<Result<_, _>>()?)
}

pub fn get_session_id(row: &Row<'_>, column: usize) -> rusqlite::Result<SessionId> {
    SessionId::parse(row.get_ref(column)?.as_bytes()?).ok_or(rusqlite::Error::InvalidColumnIndex(column))
}
