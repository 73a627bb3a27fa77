//! Lists the ways in which backends can normalize a request path.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// An ordinary path has only a few normalized forms.
const MAX_NORMALIZED_PATHS: usize = 128;

type Normalization = fn(&[u8]) -> Vec<u8>;

/// Each backend applies its own subset of these, in its own order.
const NORMALIZATIONS: [Normalization; 6] =
    [decode_all, decode_unreserved, replace_backslashes, remove_parameters, merge_slashes, resolve_dots];

/// Returns `path` and the result of every sequence of normalizations, or `None` over `MAX_NORMALIZED_PATHS`.
pub fn list_normalized_paths(path: &[u8]) -> Option<Vec<Cow<'_, [u8]>>> {
    let mut paths = vec![Cow::Borrowed(path)];
    let is_plain =
        !path.windows(2).any(|pair| matches!(pair, [b'/', b'/' | b'.'] | [_, b'%' | b'\\' | b';']));
    let mut index = usize::from(is_plain);
    while let Some(current) = paths.get(index) {
        for normalized in NORMALIZATIONS.map(|normalize| normalize(current)) {
            if !paths.iter().any(|known| **known == normalized) {
                paths.push(normalized.into());
            }
        }
        if paths.len() > MAX_NORMALIZED_PATHS {
            return None;
        }
        index += 1;
    }
    Some(paths)
}

fn decode_all(path: &[u8]) -> Vec<u8> {
    percent_decode(path).collect()
}

/// Some routers leave `%2F` and similar escapes encoded, so that they do not split a segment.
fn decode_unreserved(path: &[u8]) -> Vec<u8> {
    let mut pieces = path.split(|&byte| byte == b'%');
    let mut decoded = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let mut byte = [0];
        match piece.split_at_checked(2).filter(|(digits, _)| hex::decode_to_slice(digits, &mut byte).is_ok())
        {
            Some((_, rest)) if !b"/\\;%".contains(&byte[0]) => decoded.extend([&byte, rest].concat()),
            _ => decoded.extend([b"%", piece].concat()),
        }
    }
    decoded
}

fn replace_backslashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
}

fn remove_parameters(path: &[u8]) -> Vec<u8> {
    join_segments(split_segments(path).filter_map(|segment| segment.split(|&byte| byte == b';').next()))
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    join_segments(split_segments(path).filter(|segment| !segment.is_empty()))
}

fn resolve_dots(path: &[u8]) -> Vec<u8> {
    let mut resolved = Vec::new();
    for segment in split_segments(path) {
        match segment {
            b"." => {}
            b".." => drop(resolved.pop()),
            _ => resolved.push(segment),
        }
    }
    join_segments(resolved.into_iter())
}

fn split_segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').skip(1)
}

fn join_segments<'a>(segments: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    segments.flat_map(|segment| [b"/", segment]).collect::<Vec<_>>().concat()
}
