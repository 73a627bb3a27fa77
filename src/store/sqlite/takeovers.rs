//! The statements on takeover periods and revoked digests. The rules are those of `session::takeover`.

use rusqlite::Connection;

use super::sql::{execute, query_value};
use crate::clock::Millis;
use crate::session::takeover::{MAX_REVOKED_PER_REALM, TakeoverStatus};
use crate::store::StoreResult;

pub fn get_period_end(db: &Connection, realm: &str) -> StoreResult<Option<Millis>> {
    query_value(db, "SELECT expires_at FROM takeover_periods WHERE realm = ?", [realm])
}

pub fn start_period(db: &Connection, realm: &str, expires_at: Millis) -> StoreResult<()> {
    execute(db, "INSERT OR IGNORE INTO takeover_periods VALUES (?, ?, 0)", (realm, expires_at)).map(drop)
}

pub fn get_status(
    db: &Connection,
    realm: &str,
    digests: &[String],
    now: Millis,
) -> StoreResult<TakeoverStatus> {
    let mut select =
        db.prepare_cached("SELECT 1 FROM revoked_takeovers WHERE digest = ? AND expires_at > ?")?;
    let mut revoked = Vec::new();
    for digest in digests {
        revoked.extend(select.exists((digest, now))?.then(|| digest.clone()));
    }
    let is_open = get_period_end(db, realm)?.is_some_and(|expires_at| expires_at > now);
    Ok(TakeoverStatus { is_open, revoked })
}

pub fn revoke_digests(
    db: &Connection,
    realm: Option<&str>,
    digests: &[String],
    duration: Millis,
    now: Millis,
) -> StoreResult<()> {
    let retain_until = match realm.map(|realm| get_period_end(db, realm)).transpose()?.flatten() {
        Some(expires_at) if expires_at <= now => return Ok(()),
        Some(expires_at) => expires_at,
        None => db.query_one(
            "SELECT max(?, coalesce(max(expires_at), 0)) FROM takeover_periods",
            [now + duration],
            |row| row.get(0),
        )?,
    };
    let mut added_count = 0;
    for digest in digests {
        let replaced_count = db.execute("DELETE FROM revoked_takeovers WHERE digest = ?", [digest])?;
        added_count += db.execute("INSERT INTO revoked_takeovers VALUES (?, ?)", (digest, retain_until))?
            - replaced_count;
    }
    db.execute(
        "UPDATE takeover_periods
         SET revoked_count = revoked_count + ?1, expires_at = iif(revoked_count + ?1 < ?2, expires_at, ?3) WHERE realm = ?4",
        (added_count, MAX_REVOKED_PER_REALM, now, realm),
    )?;
    Ok(())
}
