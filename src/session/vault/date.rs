//! Cookie dates, parsed as browsers do (RFC 6265, section 5.1.1). The `cookie` crate knows only four layouts.

use std::ops::RangeInclusive;

use cookie::time::{Date, Month};

const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

/// Seconds since the Unix epoch. Any time zone is ignored.
pub fn parse_cookie_date(text: &str) -> Option<i64> {
    let is_delimiter = |character| matches!(character, '\t' | ' '..='/' | ';'..='@' | '['..='`' | '{'..='~');
    let (mut time, mut day, mut month, mut year) = (None, None, None, None);
    for token in text.split(is_delimiter) {
        // A token fills the first field that is still missing and that it matches.
        let _ = fill_field(&mut time, || parse_time(token))
            || fill_field(&mut day, || parse_digits(token, 1..=2).map(|(day, _)| day as u8))
            || fill_field(&mut month, || parse_month(token))
            || fill_field(&mut year, || parse_digits(token, 2..=4).map(|(year, _)| i32::from(year)));
    }
    let year = match year? {
        year @ 0..70 => year + 2000,
        year @ 70..100 => year + 1900,
        100..1601 => return None,
        year => year,
    };
    let [hour, minute, second] = time?;
    let date = Date::from_calendar_date(year, month?, day?).ok()?;
    Some(date.with_hms(hour, minute, second).ok()?.assume_utc().unix_timestamp())
}

fn fill_field<T>(field: &mut Option<T>, parse: impl FnOnce() -> Option<T>) -> bool {
    field.is_none() && parse().map(|value| *field = Some(value)).is_some()
}

/// The number at the start of `token`, and the rest.
fn parse_digits(token: &str, digit_count: RangeInclusive<usize>) -> Option<(u16, &str)> {
    let (digits, rest) = token.split_at(token.bytes().take_while(u8::is_ascii_digit).count());
    Some((digits.parse().ok().filter(|_| digit_count.contains(&digits.len()))?, rest))
}

fn parse_time(token: &str) -> Option<[u8; 3]> {
    let (hour, rest) = parse_digits(token, 1..=2)?;
    let (minute, rest) = parse_digits(rest.strip_prefix(':')?, 1..=2)?;
    let (second, _) = parse_digits(rest.strip_prefix(':')?, 1..=2)?;
    Some([hour, minute, second].map(|number| number as u8))
}

fn parse_month(token: &str) -> Option<Month> {
    let name = token.get(..3)?;
    let index = MONTHS.iter().position(|month| month.eq_ignore_ascii_case(name))?;
    Some(Month::January.nth_next(index as u8))
}

#[cfg(test)]
mod tests {
    use super::parse_cookie_date;

    #[test]
    fn each_layout_gives_the_same_time() {
        for text in [
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 UTC",
            "Sun Nov  6 08:49:37 1994",
            "Sun, 6 Nov 1994 8:49:37 -0000",
            "\"Sun, 06 NOVEMBER 1994 08:49:37 +0200\"",
            "Sun Nov 06 1994 08:49:37 GMT+0000 (Coordinated Universal Time)",
            "08:49:37Z 6th nov 1994 é",
        ] {
            assert_eq!(parse_cookie_date(text), Some(784_111_777), "{text}");
        }
        assert_eq!(parse_cookie_date("Mon, 01-Jan-0001 00:00:00 GMT"), Some(978_307_200));
    }

    #[test]
    fn an_incomplete_or_impossible_date_is_rejected() {
        for text in [
            "",
            "0",
            "06 Nov 1994",
            "1994-11-06 08:49:37",
            "31 Nov 1994 08:49:37",
            "06 Nov 1600 08:49:37",
            "06 Nov 1994 24:00:00",
            "06 Nov 19940 08:49:37",
        ] {
            assert_eq!(parse_cookie_date(text), None, "{text}");
        }
    }
}
