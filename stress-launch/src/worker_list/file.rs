//! The files that list hosts: plain lists, MPI hostfiles and Slurm's `NodeName=` lines.
//!
//! A host that is left out would pass untested, so a line that could hide one is refused.

use super::sheet::Header;
use crate::{Failure, host_range, messages::say};

pub(super) const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// Room for a title and some notes above the header.
const HEADER_WITHIN_LINES: usize = 20;
/// With no header to say so, a lower number after a host is its count of slots, as in MPICH.
const LOWEST_PORT: u16 = 1024;

pub(super) type Found<'a> = dyn FnMut(&str, Option<u16>) -> Result<(), Failure> + 'a;

/// Calls `found` with each host or range, and its port if that stands apart.
pub fn read(
    text: &str,
    mut found: impl FnMut(&str, Option<u16>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let lines = || (1..).zip(text.lines());
    let on_line = |number: usize| move |failure: Failure| failure.about(format!("line {number}"));
    if lines().any(|(_, line)| slurm_nodes(line).is_some()) {
        return lines().try_for_each(|(number, line)| {
            read_slurm_line(line, &mut found).map_err(on_line(number))
        });
    }
    let (mut below, mut first_host) = (0, None);
    for (number, line) in lines().take(HEADER_WITHIN_LINES) {
        let Some(header) = Header::of(line) else {
            first_host = first_host.or(could_be_host(line).map(|host| (number, host)));
            continue;
        };
        if let Some((above, host)) = first_host {
            if !header.is_certain {
                continue;
            }
            let problem = format!(
                "{host:?} is above the header on line {number}: move it down, or put \"# \" before it"
            );
            return Err(on_line(above)(Failure::bad_input(problem)));
        }
        if header.has_columns() {
            let start = text.split_inclusive('\n').take(number).map(str::len).sum();
            return header.read_rows(&text[start..], number, &mut found);
        }
        // It could be a host's name, and is one if it is all that the file holds.
        if header.is_certain || lines().skip(number).any(|(_, line)| !bare(line).is_empty()) {
            below = number;
            if !header.is_certain {
                say(format!("note: {:?} on line {number} is read as a heading", bare(line)));
            }
        }
        break;
    }
    let lowest_port = if below == 0 { LOWEST_PORT } else { 1 };
    lines().skip(below).try_for_each(|(number, line)| {
        read_line(line, lowest_port, &mut found).map_err(on_line(number))
    })
}

fn slurm_nodes(line: &str) -> Option<&str> {
    let (key, nodes) = bare(line).split_whitespace().next()?.split_once('=')?;
    key.eq_ignore_ascii_case("NodeName").then_some(nodes)
}

/// Slurm's other settings are passed over.
fn read_slurm_line(line: &str, found: &mut Found<'_>) -> Result<(), Failure> {
    match slurm_nodes(line) {
        Some("DEFAULT") => Ok(()),
        Some(nodes) => host_range::split(nodes, &[',']).try_for_each(|node| found(node, None)),
        None if bare(line).split_whitespace().next().is_some_and(is_setting) => Ok(()),
        None => read_line(line, LOWEST_PORT, found),
    }
}

/// A cell that is spelled as hosts are, and unlike a title or a date.
fn could_be_host(line: &str) -> Option<&str> {
    bare(line).split(SEPARATORS).map(bare).find(|cell| {
        let mut words = cell.split_whitespace();
        let first = words.next().unwrap_or_default();
        let has = |kind: fn(&u8) -> bool| first.as_bytes().iter().any(kind);
        let is_name = has(u8::is_ascii_alphabetic)
            && (has(u8::is_ascii_digit) || !has(u8::is_ascii_uppercase));
        (is_name || first.matches('.').count() == 3)
            && !is_setting(first)
            && words.all(|word| is_setting(word) || port(word).is_some())
    })
}

/// Without a comment, and the padding that sheets and people add.
pub(super) fn bare(text: &str) -> &str {
    let mut comments = text.match_indices('#').map(|(at, _)| &text[..at]);
    let begins = |before: &&str| {
        before.is_empty() || before.ends_with(' ') || text[before.len()..].starts_with("# ")
    };
    unpadded(comments.find(begins).unwrap_or(text))
}

pub(super) fn unpadded(text: &str) -> &str {
    text.trim_matches(|c: char| {
        c.is_whitespace() || "\"'\u{feff}\u{200b}".contains(c) || SEPARATORS.contains(&c)
    })
}

/// `None` if it is no number. A sheet may have made `12345.0` of it.
pub(super) fn port(cell: &str) -> Option<Result<u16, Failure>> {
    let number = cell.parse::<f64>().ok().filter(|_| !cell.contains(char::is_alphabetic))?;
    let is_port = number >= 1.0 && number == f64::from(number as u16);
    Some(is_port.then_some(number as u16).ok_or_else(|| bad_port(cell)))
}

pub(super) fn bad_port(cell: &str) -> Failure {
    Failure::bad_input(format!("{cell:?} is not a port: it must be from 1 to 65535"))
}

pub(super) fn is_total(cell: &str) -> bool {
    let label = cell.trim_end_matches(':').to_lowercase();
    ["total", "totals", "subtotal", "grand total", "sum"].contains(&&*label)
}

fn is_setting(word: &str) -> bool {
    word.contains('=') && !word.contains("://")
}

/// Whether a line that begins with `#` is a sheet's row, such as `#N/A` or `#102,gpu02`.
fn is_row(line: &str) -> bool {
    let Some(rest) =
        line.trim_start().strip_prefix('#').filter(|it| it.starts_with(char::is_alphanumeric))
    else {
        return false;
    };
    let (first, others) = rest.split_once(SEPARATORS).unwrap_or((rest, ""));
    let is_error = first == "N/A" || (first.ends_with(['!', '?']) && first == first.to_uppercase());
    is_error
        || (!first.contains(' ') && could_be_host(others).is_some() && Header::of(rest).is_none())
}

/// Hosts, or hosts that each have their port after them. `slots=8` and its like are passed over.
fn read_line(line: &str, lowest_port: u16, found: &mut Found<'_>) -> Result<(), Failure> {
    if is_row(line) || matches!(line.trim(), "\"" | "''" | "\"\"\"\"") {
        return Err(unclear(line.trim()));
    }
    let line = bare(line);
    if line.starts_with("sep=")
        || line.split(SEPARATORS).chain(line.split(' ')).next().is_some_and(is_total)
    {
        return Ok(());
    }
    let (mut entries, mut ports) = (Vec::<(&str, Option<u16>)>::new(), 0);
    for cell in host_range::split(line, &SEPARATORS).take(super::MAX_WORKERS + 2) {
        let words = host_range::split(cell, &[' ', '\u{a0}']).map(unpadded);
        for (place, word) in words.filter(|it| !it.is_empty()).enumerate() {
            match (port(word), entries.last_mut()) {
                (None, Some(_)) if place > 0 && is_setting(word) => {}
                (None, Some(_)) if word.starts_with("slots=") || word.starts_with("max_slots=") => {
                }
                (None, _) if place == 0 && !is_setting(word) => entries.push((word, None)),
                (Some(port), Some((_, own @ None))) => (*own, ports) = (Some(port?), ports + 1),
                _ => return Err(unclear(word)),
            }
        }
    }
    if let Some((stray, _)) = entries.iter().find(|(_, port)| ports > 0 && port.is_none()) {
        return Err(unclear(stray));
    }
    let is_slots =
        |number: &str| number.parse().is_ok_and(|it: u16| (1..lowest_port).contains(&it));
    entries.into_iter().try_for_each(|(host, port)| {
        let without_slots = host.split_once(':').filter(|&(_, rest)| is_slots(rest));
        found(without_slots.map_or(host, |(host, _)| host), port.filter(|&it| it >= lowest_port))
    })
}

pub(super) fn unclear(word: &str) -> Failure {
    Failure::bad_input(format!(
        "it is not clear what {word:?} is: write one host a line, or add a header such as host,port"
    ))
}
