//! The fixed limits on what a response may write. [`Policy`](super::Policy) has the configurable ones.

pub const MAX_WRITES: usize = 1000;
pub const MAX_USER_SIZE: usize = 512;
/// Per session, in the vault.
pub const MAX_COOKIES: usize = 64;
pub const MAX_VAULT_COOKIE_SIZE: usize = 32 << 10;

pub fn is_valid_user(user: &str) -> bool {
    (1..=MAX_USER_SIZE).contains(&user.len())
}
