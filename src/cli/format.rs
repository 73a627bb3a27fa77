//! Formats text for a terminal.

const MAX_COLUMN_WIDTH: usize = 40;

/// Escapes control and other unprintable characters, so that session data cannot control the terminal.
pub fn escape_unprintable(text: &str) -> String {
    // `escape_debug` keeps combining marks within a string, but would escape these three.
    const UNESCAPED: [char; 3] = ['"', '\'', '\\'];
    let escape_part = |part: &str| {
        let prefix = part.trim_end_matches(UNESCAPED);
        format!("{}{}", prefix.escape_debug(), &part[prefix.len()..])
    };
    text.split_inclusive(UNESCAPED).map(escape_part).collect()
}

/// Formats "1 page" or "2 pages".
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats `rows` under `header`, or returns `empty_message` if there are none.
pub fn format_list<const N: usize>(
    header: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    empty_message: &str,
) -> String {
    match rows.len() {
        0 => empty_message.into(),
        _ => format_table(std::iter::once(header.map(String::from)).chain(rows).map(Vec::from)),
    }
}

pub fn format_table(rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> =
        rows.map(|row| row.iter().map(|cell| escape_unprintable(cell)).collect()).collect();
    let get_width = |column: usize| {
        let cell_widths = rows.iter().filter_map(|row| Some(row.get(column)?.chars().count()));
        cell_widths.max().unwrap_or(0).min(MAX_COLUMN_WIDTH)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(get_width).collect();
    let format_row = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(format_row).collect::<Vec<_>>().join("\n")
}
