//! Text for a terminal, and for pasting into a shell.

/// Shows control characters instead of letting a terminal obey them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        match c.is_control() && !matches!(c, '\n' | '\t') {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

pub fn columns(rows: Vec<Vec<String>>) -> String {
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell}{}  ", " ".repeat(width - cell.chars().count())));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// The words as a shell would need them.
pub fn shell_line(words: &[impl AsRef<str>]) -> String {
    let quote = |word: &str| {
        // shlex would also quote every --key=value, which is safe bare after the first word.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=/.,:%+@".contains(c);
        match !word.is_empty() && word.chars().all(is_plain) {
            true => word.into(),
            false => shlex::try_quote(word).unwrap_or_default().into_owned(),
        }
    };
    words.iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// `0-2,7`, from ascending numbers.
pub fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        single => single[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// `copies`, from `--copies <N>` or `--copies: too few`.
pub fn leading_key(text: &str) -> Option<&str> {
    text.strip_prefix("--")?.split([' ', ':', '=', '[']).next()
}
