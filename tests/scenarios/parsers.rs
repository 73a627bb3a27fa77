//! Property tests of the token, cookie and header parsers.

use http::{HeaderMap, HeaderValue};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use sessiongate::session::handle::Handle;
use sessiongate::session::spring::SpringSession;
use sessiongate::session::{Attributes, Changes, Policy, Token, cookie, headers};

fn generate_json_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "(?s).{0,8}".prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map(".{0,3}", inner, 0..3).prop_map(|fields| json!(fields)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn token_has_one_canonical_encoding(text in "[01][0-9a-f]{33}\\.[0-9a-f]{32}", index in 0..67_usize, byte: u8) {
        prop_assert_eq!(Token::parse(text.as_bytes()).unwrap().expose_secret(), text.clone());
        let mut mutated = text.into_bytes();
        mutated[index] = byte;
        prop_assert!(Token::parse(&mutated).is_none_or(|token| token.expose_secret().as_bytes() == mutated));
    }

    #[test]
    fn session_cookie_is_found_among_arbitrary_cookies(before: Vec<u8>, after: Vec<u8>, space in "[ \t]{0,2}") {
        let header = [&before[..], b";", space.as_bytes(), b"sessiongate=ours", space.as_bytes(), b";xsessiongate=a;sessiongate2=b;", &after].concat();
        let found: Vec<_> = cookie::split_pairs(&header).filter_map(|pair| cookie::get_pair_value(pair, "sessiongate")).collect();
        prop_assert_eq!(found, [b"ours"]);
    }

    #[test]
    fn any_json_value_round_trips_as_ascii(name in "(?s).{0,8}", value in generate_json_value()) {
        let expected = json!({name: value});
        let header = HeaderValue::from_bytes(expected.to_string().replace('\x7f', "\\u007f").as_bytes()).unwrap();
        let changes = Changes::parse(&HeaderMap::from_iter([(headers::SET, header)]), &Policy::default());
        let data = Attributes::default().apply_writes(&changes.writes, &Policy::default()).unwrap();
        prop_assert!(data.as_json().iter().all(|byte| (b' '..=b'~').contains(byte)));
        prop_assert_eq!(serde_json::from_slice::<Value>(data.as_json()).unwrap(), expected);
    }

    #[test]
    fn malformed_header_is_rejected_but_logout_still_applies(text in r#"[\[\]{}":,\\a-c0-9 .é-]{0,16}"#) {
        let fields = [(headers::SET, text.as_bytes().try_into().unwrap()), (headers::CONTROL, HeaderValue::from_static("logout"))];
        let changes = Changes::parse(&HeaderMap::from_iter(fields), &Policy::default());
        let objects = serde_json::from_str::<Vec<serde_json::Map<String, Value>>>(&format!("[{text}]"));
        prop_assert_eq!(changes.error.is_none(), objects.is_ok_and(|objects| !objects.is_empty()));
        prop_assert!(changes.to_termination_only().logout);
    }

    #[test]
    fn user_round_trips_through_header_encoding(user in "(?s).{1,20}") {
        let encoded = headers::encode_text(&user);
        prop_assert!(encoded.bytes().all(|byte| byte.is_ascii_graphic()));
        prop_assert_eq!(percent_encoding::percent_decode_str(&encoded).decode_utf8().unwrap(), user.as_str());
        prop_assert!(Handle::parse(&user).is_none());
    }

    #[test]
    fn corrupt_java_stream_yields_no_user(stream in prop::collection::vec(prop_oneof![0x70..0x7f_u8, 0..3_u8], 0..200)) {
        let context = [&b"\xac\xed\x00\x05"[..], &stream].concat();
        let fields: [(&[u8], &[u8]); 3] = [(b"lastAccessedTime", b"5"), (b"maxInactiveInterval", b"9"), (b"sessionAttr:SPRING_SECURITY_CONTEXT", &context)];
        prop_assert_eq!(SpringSession::from_fields(&fields, None, 6, 4096).unwrap().session.user, None);
    }
}
