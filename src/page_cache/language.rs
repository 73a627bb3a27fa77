//! One spelling for equivalent `Accept-Language` values, so that they share a variant.
//!
//! The backend is sent that spelling too. Otherwise a client could store the response to a spelling
//! that the backend misreads under the key of the usual one.

use http::HeaderValue;

/// Removes optional whitespace and applies the letter case of BCP 47, as in `zh-Hant-TW,en;q=0.5`.
/// The order stays, since backends take the first of equal weights.
pub fn normalize_accept_language(value: &HeaderValue) -> HeaderValue {
    let mut normalized = Vec::with_capacity(value.len());
    for part in value.as_bytes().split_inclusive(|byte| matches!(byte, b',' | b';')) {
        let (text, separator) =
            part.split_at(part.len() - usize::from(matches!(part.last(), Some(b',' | b';'))));
        let start = normalized.len();
        normalized.extend(text.trim_ascii().iter().map(u8::to_ascii_lowercase));
        for subtag in normalized[start..].split_mut(|&byte| byte == b'-').skip(1) {
            match subtag {
                [_, _] => subtag.make_ascii_uppercase(),
                [initial, _, _, _] => initial.make_ascii_uppercase(),
                _ => {}
            }
        }
        normalized.extend_from_slice(separator);
    }
    normalized.try_into().unwrap_or_else(|_| value.clone())
}
