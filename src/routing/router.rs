//! An index by host and path prefix. A lookup's cost hardly depends on the number of entries.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Router<T> {
    /// By host name, and by `.domain` for a wildcard.
    by_host: BTreeMap<String, PathIndex<T>>,
    any_host: PathIndex<T>,
}

#[derive(Default)]
struct PathIndex<T> {
    root: Option<T>,
    by_prefix: BTreeMap<Vec<u8>, T>,
    max_prefix_length: usize,
}

impl<T: Default> Router<T> {
    /// `host` is a name, `*.domain`, or `None` for any host. `prefix` has no trailing slash.
    pub fn get_or_insert(&mut self, host: Option<&str>, prefix: Vec<u8>, value: T) -> &mut T {
        let paths = match host {
            Some(host) => self.by_host.entry(host.trim_start_matches('*').to_owned()).or_default(),
            None => &mut self.any_host,
        };
        paths.max_prefix_length = paths.max_prefix_length.max(prefix.len());
        if prefix.is_empty() {
            paths.root.get_or_insert(value)
        } else {
            paths.by_prefix.entry(prefix).or_insert(value)
        }
    }

    pub fn has_hosts(&self) -> bool {
        !self.by_host.is_empty()
    }

    /// Tries the exact host, wildcards from the longest, then any host. Within each, the longest prefix wins.
    pub fn find_match(&self, host: &str, path: &[u8]) -> Option<&T> {
        let dots = host.bytes().enumerate().filter(|&(_, byte)| byte == b'.');
        let hosts = std::iter::once(host).chain(dots.map(|(index, _)| &host[index..]));
        let mut indexes = hosts.filter_map(|host| self.by_host.get(host)).chain([&self.any_host]);
        indexes.find_map(|paths| paths.find_longest_prefix(path))
    }
}

impl<T> PathIndex<T> {
    fn find_longest_prefix(&self, path: &[u8]) -> Option<&T> {
        let ends_segment = |&end: &usize| path.get(end).is_none_or(|&byte| byte == b'/');
        let mut ends = (1..=path.len().min(self.max_prefix_length)).rev().filter(ends_segment);
        ends.find_map(|end| self.by_prefix.get(&path[..end])).or(self.root.as_ref())
    }
}
