//! The files that list hosts: plain lists, MPI hostfiles and sheets.

use crate::{Failure, host_range, messages::say};

const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// In lower case and letters alone. Of several such columns, the one that is first here counts.
const HOST_HEADINGS: [&str; 19] = [
    "worker",
    "workers",
    "host",
    "hosts",
    "hostname",
    "hostnames",
    "fqdn",
    "node",
    "nodes",
    "nodename",
    "nodelist",
    "ip",
    "ipaddress",
    "address",
    "endpoint",
    "server",
    "servers",
    "machine",
    "name",
];
const PORT_HEADINGS: [&str; 3] = ["port", "workerport", "portnumber"];
/// Room for a title and some notes above the header.
const HEADER_WITHIN_LINES: usize = 20;

type Found<'a> = dyn FnMut(&str, Option<u16>) -> Result<(), Failure> + 'a;

/// Calls `found` with each host or range, and its port if that stands apart.
pub fn read(
    text: &str,
    mut found: impl FnMut(&str, Option<u16>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let lines = || (1..).zip(text.lines());
    let mut below = 0;
    let mut is_list = false;
    for (number, line) in lines().take(HEADER_WITHIN_LINES) {
        match Header::of(line) {
            Some(header) if header.separator.is_some() && (!is_list || header.port.is_some()) => {
                let start = text.split_inclusive('\n').take(number).map(str::len).sum();
                return header.read_rows(&text[start..], number, &mut found);
            }
            Some(_) if !is_list => {
                // It could be a host's name, and is one if it is all that the file holds.
                if bare(line).bytes().all(|byte| byte.is_ascii_lowercase()) {
                    if lines().skip(number).all(|(_, line)| bare(line).is_empty()) {
                        break;
                    }
                    say(format!("note: {:?} on line {number} is read as a heading", bare(line)));
                }
                below = number;
                break;
            }
            _ => is_list |= lists_hosts(line),
        }
    }
    lines().skip(below).try_for_each(|(number, line)| {
        read_line(line, &mut found).map_err(|failure| failure.about(format!("line {number}")))
    })
}

/// Unlike a title or a comment.
fn lists_hosts(line: &str) -> bool {
    let mut count = 0;
    let read = read_line(line, &mut |_, _| {
        count += 1;
        Ok(())
    });
    read.is_ok() && count > 0
}

/// Without a comment, and the padding that sheets and people add.
fn bare(text: &str) -> &str {
    let is_padding =
        |c: char| c.is_whitespace() || "\"'\u{feff}\u{200b}".contains(c) || SEPARATORS.contains(&c);
    text.split('#').next().unwrap_or_default().trim_matches(is_padding)
}

/// `None` if it is no number. A sheet may have made `12345.0` of it.
fn port(cell: &str) -> Option<Result<u16, Failure>> {
    let number = cell.parse::<f64>().ok().filter(|_| !cell.contains(char::is_alphabetic))?;
    let is_port = number >= 1.0 && number == f64::from(number as u16);
    Some(is_port.then_some(number as u16).ok_or_else(|| bad_port(cell)))
}

fn bad_port(cell: &str) -> Failure {
    Failure::bad_input(format!("{cell:?} is not a port: it must be from 1 to 65535"))
}

/// Hosts, or hosts that each have their port after them. `slots=8` and its like are passed over.
fn read_line(line: &str, found: &mut Found<'_>) -> Result<(), Failure> {
    let line = bare(line);
    let (mut entries, mut ports) = (Vec::<(&str, Option<u16>)>::new(), 0);
    let is_setting = |word: &&str| word.contains('=') && !word.contains("://");
    for cell in host_range::split(line, &SEPARATORS).take(super::MAX_WORKERS + 2) {
        let words = host_range::split(cell, &[' ', '\u{a0}']).map(bare);
        for (place, word) in words.filter(|it| !it.is_empty() && !is_setting(it)).enumerate() {
            match (port(word), entries.last_mut()) {
                (None, _) if place == 0 => entries.push((word, None)),
                (Some(port), Some((_, own @ None))) => (*own, ports) = (Some(port?), ports + 1),
                _ => return Err(unclear(word)),
            }
        }
    }
    if let Some((stray, _)) = entries.iter().find(|(_, port)| ports > 0 && port.is_none()) {
        return Err(unclear(stray));
    }
    entries.into_iter().try_for_each(|(host, port)| found(host, port))
}

fn unclear(word: &str) -> Failure {
    Failure::bad_input(format!(
        "it is not clear what {word:?} is: write one host a line, or add a header such as host,port"
    ))
}

struct Header {
    /// `None` if the lines below it read as a plain list does.
    separator: Option<u8>,
    host: usize,
    port: Option<usize>,
    title: String,
}

impl Header {
    fn of(line: &str) -> Option<Self> {
        let key = |cell: &str| {
            let kept = cell.chars().filter(|&c| c.is_alphanumeric() || ".:[=".contains(c));
            kept.collect::<String>().to_lowercase()
        };
        let is_comment =
            line.trim_start().strip_prefix('#').is_some_and(|rest| !rest.starts_with(SEPARATORS));
        let line = if is_comment { "" } else { line.split(" # ").next()? };
        let separator = SEPARATORS.into_iter().filter(|&it| line.contains(it));
        let separator = separator.max_by_key(|&it| line.matches(it).count());
        let cells: Vec<_> = line.split(separator.unwrap_or('\n')).collect();
        let keys: Vec<_> = cells.iter().map(|cell| key(cell)).collect();
        let column = |names: &[&str]| {
            let is_named = |key: &str, name| {
                key == name || (separator.is_none() && key.strip_suffix("port") == Some(name))
            };
            names.iter().find_map(|&name| keys.iter().position(|key| is_named(key, name)))
        };
        let (host, port) = (column(&HOST_HEADINGS)?, column(&PORT_HEADINGS));
        // `node,node2` and `server,9000` are lists.
        let has_digits = keys.iter().any(|key| key.contains(|c: char| c.is_ascii_digit()));
        let is_capitalised = cells[host].contains(char::is_uppercase);
        let is_ours = keys.starts_with(&["worker".into(), "gpu".into()]);
        (!has_digits || port.is_some() || is_capitalised || is_ours).then(|| Self {
            separator: separator.map(|it| it as u8),
            host,
            port,
            title: bare(cells[host]).into(),
        })
    }

    fn read_rows(&self, rows: &str, above: usize, found: &mut Found<'_>) -> Result<(), Failure> {
        let mut reader = csv::ReaderBuilder::new();
        reader.has_headers(false).flexible(true).comment(Some(b'#'));
        for row in
            reader.delimiter(self.separator.unwrap_or(b',')).from_reader(rows.as_bytes()).records()
        {
            let row = row.map_err(Failure::bad_input)?;
            let number = above as u64 + row.position().map_or(0, csv::Position::line);
            self.read_row(&row, found)
                .map_err(|failure| failure.about(format!("line {number}")))?;
        }
        Ok(())
    }

    fn read_row(&self, row: &csv::StringRecord, found: &mut Found<'_>) -> Result<(), Failure> {
        let cell = |column| row.get(column).map(bare).filter(|cell| !cell.is_empty());
        // A quote that is never closed would swallow every host below it.
        if row.iter().any(|cell| cell.ends_with('\n')) {
            return Err(Failure::bad_input("a quote is not closed"));
        }
        match cell(self.host) {
            Some(host) if host == self.title => Ok(()),
            Some(host) if port(host).is_some() => Err(unclear(host)),
            Some(host) => {
                let port = self.port.and_then(cell).map(|it| port(it).unwrap_or(Err(bad_port(it))));
                let port = port.transpose()?;
                host_range::split(host, &[',']).try_for_each(|host| found(bare(host), port))
            }
            None if (0..row.len()).all(|column| cell(column).is_none()) => Ok(()),
            None => Err(Failure::bad_input(format!("it has nothing under {:?}", self.title))),
        }
    }
}
