//! One module for each promise in docs/promises.md.

mod clients_cannot_forge_a_session;
mod cookies_are_safe_by_default;
mod ended_session_is_not_revived;
mod login_invalidates_old_token;
mod no_lost_updates;
mod outage_is_not_a_logout;
mod provisional_sessions_do_not_evict_confirmed;
mod read_your_writes;
mod reads_do_not_write;
mod secrets_do_not_leak;
