//! Sessions that a Spring app stores in the same Redis.

use std::sync::LazyLock;

use redis::Cmd;
use tokio::time::Instant;

use super::hash_record::parse_hash_fields;
use super::shards::ShardClient;
use crate::clock::Millis;
use crate::redis_client::{ConnectionKind, Script};
use crate::session::spring::{EXPIRED_FIELD, SpringSession, SpringSettings};
use crate::store::{StoreError, StoreResult};

static TOUCH: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/spring.lua").into()));
const TOUCH_INTERVAL: Millis = 1000;
const MINUTE: Millis = 60_000;

pub async fn load_and_touch(
    client: &ShardClient,
    settings: &SpringSettings,
    id: &str,
    max_size: usize,
) -> StoreResult<Option<(SpringSession, StoreResult<()>)>> {
    let (router, namespace) = (&client.router, &settings.namespace);
    let key = format!("{namespace}:sessions:{id}");
    let reply = router.send_command(0, ConnectionKind::Reads, Instant::now(), &|| Cmd::hgetall(&key)).await?;
    let (fields, now) = (parse_hash_fields(&reply.value)?, reply.server_time);
    let required_authorities = settings.required_authorities.as_deref();
    let Some(spring) = SpringSession::from_fields(&fields, required_authorities, now, max_size) else {
        return Ok(None);
    };
    if now < spring.last_accessed.saturating_add(TOUCH_INTERVAL) {
        return Ok(Some((spring, Ok(()))));
    }
    let get_field = |field: &str| {
        fields.iter().find(|(name, _)| *name == field.as_bytes()).map_or(&[][..], |(_, stored)| stored)
    };
    let interval = spring.interval_seconds.saturating_mul(1000);
    let deadline = now.saturating_add_signed(interval);
    let minute = (deadline / MINUTE + 1).saturating_mul(MINUTE);
    let keys = [
        key.clone(),
        format!("{namespace}:sessions:expires:{id}"),
        format!("{namespace}:expirations:{minute}"),
        format!("{namespace}:sessions:expirations"),
    ];
    let arguments = (
        (&spring.stored_time, get_field("maxInactiveInterval"), EXPIRED_FIELD, get_field(EXPIRED_FIELD)),
        (spring.serialize_time(now), interval, deadline),
        (spring.serialize_string(&format!("expires:{id}")), spring.serialize_string(id)),
    );
    let add_arguments = |command: &mut Cmd| _ = command.arg(keys.len()).arg(&keys).arg(&arguments);
    let touch_result = router.run_script(&TOUCH, 0, ConnectionKind::Commits, &add_arguments).await;
    Ok(Some((spring, touch_result.map(drop).map_err(StoreError::from))))
}
