//! The canonical JSON that is stored and sent upstream: compact and in visible ASCII.
//!
//! Values stay text throughout, so that numbers keep every digit and objects keep their order.

use std::fmt::Write;

use serde_json::value::RawValue;

pub const MAX_DEPTH: usize = 32;

/// Returns the canonical form of `value`, or `None` if it nests deeper than [`MAX_DEPTH`].
pub fn canonicalize_value(value: &RawValue) -> Option<String> {
    let mut rest = value.get();
    let mut output = String::with_capacity(rest.len());
    let mut depth = 0;
    while let Some(next) = rest.chars().next() {
        let mut length = next.len_utf8();
        match next {
            '"' => {
                length = get_literal_length(rest);
                push_string(&mut output, &rest[..length]);
            }
            ' ' | '\t' | '\r' | '\n' => {}
            '[' | '{' if depth == MAX_DEPTH => return None,
            other => {
                depth += usize::from(matches!(other, '[' | '{'));
                depth -= usize::from(matches!(other, ']' | '}'));
                output.push(other);
            }
        }
        rest = &rest[length..];
    }
    Some(output)
}

/// The canonical JSON string for `text`.
pub fn quote_string(text: &str) -> String {
    let mut quoted = String::with_capacity(text.len() + 2);
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\') {
        quoted.extend(["\"", text, "\""]);
    } else {
        push_ascii(&mut quoted, &serde_json::Value::from(text).to_string());
    }
    quoted
}

/// The length of the string literal that `json` starts with, quotes included.
fn get_literal_length(json: &str) -> usize {
    let mut escaped = false;
    let closing_index = json.bytes().skip(1).position(|byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    });
    closing_index.map_or(json.len(), |index| index + 2)
}

fn push_string(output: &mut String, literal: &str) {
    // A lone surrogate, which JavaScript can produce, does not parse and keeps its escape.
    if literal.contains('\\')
        && let Ok(text) = serde_json::from_str::<String>(literal)
    {
        output.push_str(&quote_string(&text));
    } else {
        push_ascii(output, literal);
    }
}

fn push_ascii(output: &mut String, literal: &str) {
    for character in literal.chars() {
        if character < '\x7f' {
            output.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(output, "\\u{unit:04x}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn canonicalize_text(json: &str) -> Option<String> {
        canonicalize_value(serde_json::from_str(json).unwrap())
    }

    #[test]
    fn canonical_form_preserves_the_value() {
        let cases = [
            (r#"{ "b" : [ ] , "a" : "x y" }"#, r#"{"b":[],"a":"x y"}"#),
            (r#""é\u00E9\/\u0041""#, r#""\u00e9\u00e9/A""#),
            ("\"🛒\x7f\"", r#""\ud83d\uded2\u007f""#),
            (r#"["\\", "\" ]"]"#, r#"["\\","\" ]"]"#),
            (r#""\ud83d""#, r#""\ud83d""#),
            ("12345678901234567890123.10", "12345678901234567890123.10"),
        ];
        for (input, expected) in cases {
            assert_eq!(canonicalize_text(input).as_deref(), Some(expected));
        }
    }

    #[test]
    fn depth_is_limited() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(canonicalize_text(&nested(MAX_DEPTH)).is_some());
        assert!(canonicalize_text(&nested(MAX_DEPTH + 1)).is_none());
        assert!(canonicalize_text(&nested(30_000)).is_none());
    }
}
