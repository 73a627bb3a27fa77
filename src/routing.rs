//! Matching of hosts and paths.

mod normalize;
mod router;

pub use self::normalize::list_normalized_paths;
pub use self::router::Router;

/// The rest of `path` after `prefix`, if `prefix` ends at a segment boundary.
pub fn strip_path_prefix<'a>(prefix: &str, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

/// Folds letter case. Going through upper case also maps `ı` and `ſ` to `i` and `s`.
pub fn fold_case(path: &[u8]) -> Vec<u8> {
    String::from_utf8_lossy(path).to_uppercase().to_lowercase().replace("i\u{307}", "i").into()
}
