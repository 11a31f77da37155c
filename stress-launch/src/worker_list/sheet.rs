//! Hosts in a column of a sheet, under a header.

use super::file::{Found, SEPARATORS, bad_port, is_total, port, unclear, unpadded};
use crate::{Failure, host_range};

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

pub(super) struct Header {
    separator: Option<char>,
    /// In lower case, and without spaces or marks.
    keys: Vec<String>,
    host: usize,
    port: Option<usize>,
    /// It could not be a line of hosts.
    pub is_certain: bool,
}

fn key(cell: &str) -> String {
    let kept = cell.chars().filter(|&c| c.is_alphanumeric() || ".:[=#".contains(c));
    kept.collect::<String>().to_lowercase()
}

impl Header {
    pub fn of(line: &str) -> Option<Self> {
        let is_comment =
            line.trim_start().strip_prefix('#').is_some_and(|rest| !rest.starts_with(SEPARATORS));
        let line = line.split(" # ").next().filter(|_| !is_comment)?;
        let separator = SEPARATORS.into_iter().filter(|&it| line.contains(it));
        let separator = separator.max_by_key(|&it| line.matches(it).count());
        let cells = reader(separator, line).into_records().next()?.ok()?;
        let keys = Vec::from_iter(cells.iter().map(key));
        let column = |names: &[&str]| {
            let is_named = |key: &str, name| {
                key == name || (separator.is_none() && key.strip_suffix("port") == Some(name))
            };
            names.iter().find_map(|&name| keys.iter().position(|key| is_named(key, name)))
        };
        let (host, port) = (column(&HOST_HEADINGS)?, column(&PORT_HEADINGS));
        let is_ours = keys.starts_with(&["worker".into(), "gpu".into()]);
        let is_certain = port.is_some() || is_ours || cells[host].contains(char::is_uppercase);
        // `node,node2` and `server,9000` are lists.
        let has_digits = keys.iter().any(|key| key.contains(|c: char| c.is_ascii_digit()));
        let is_certain =
            is_certain || (!has_digits && keys.iter().filter(|it| !it.is_empty()).count() > 1);
        (is_certain || !has_digits).then_some(Self { separator, keys, host, port, is_certain })
    }

    /// If not, the lines below it read as a plain list does.
    pub fn has_columns(&self) -> bool {
        self.separator.is_some()
    }

    pub fn read_rows(
        &self,
        rows: &str,
        above: usize,
        found: &mut Found<'_>,
    ) -> Result<(), Failure> {
        let on_line =
            |number: usize, failure: Failure| failure.about(format!("line {}", above + number));
        let after_gap = self.keys.iter().skip(self.host).skip_while(|key| !key.is_empty());
        if self.keys.iter().filter(|&key| *key == self.keys[self.host]).count() > 1
            || after_gap.into_iter().any(|key| HOST_HEADINGS.contains(&&**key))
        {
            return Err(on_line(
                0,
                Failure::bad_input("there are two tables side by side: put one under the other"),
            ));
        }
        // Two of these would make one cell of all the rows between them.
        let is_ditto = |cell: &str| cell.trim() == "\"";
        if let Some(at) =
            rows.lines().position(|line| line.split(|c| Some(c) == self.separator).any(is_ditto))
        {
            return Err(on_line(
                at + 1,
                Failure::bad_input("a quote stands alone: if it is a ditto mark, write the value"),
            ));
        }
        for row in reader(self.separator, rows).records() {
            let row = row.map_err(Failure::bad_input)?;
            // The reader's own count is of where it began to look, before any empty lines.
            let (line, byte) =
                row.position().map_or((0, 0), |it| (it.line() as usize, it.byte() as usize));
            let empty = rows.bytes().skip(byte).take_while(|&byte| byte == b'\n').count();
            self.read_row(&row, found).map_err(|failure| on_line(line + empty, failure))?;
        }
        Ok(())
    }

    fn read_row(&self, row: &csv::StringRecord, found: &mut Found<'_>) -> Result<(), Failure> {
        let refuse = |problem: String| Err(Failure::bad_input(problem));
        let cell = |column| row.get(column).map(str::trim).filter(|cell| !cell.is_empty());
        // A quote that is never closed, or is closed by an inch mark, swallows the rows below it.
        let is_like_a_row =
            |line: &str| line.matches(|c| Some(c) == self.separator).count() + 1 >= self.keys.len();
        if row.iter().any(|cell| cell.ends_with('\n') || cell.lines().skip(1).any(is_like_a_row)) {
            return refuse("a quote is not closed on its line".into());
        }
        let Some(first) = (0..row.len()).find_map(cell) else { return Ok(()) };
        let host = cell(self.host).map(|it| unpadded(it.split(" #").next().unwrap_or(it)));
        let is_label = host.is_none_or(|host| host == first || host.parse::<f64>().is_ok());
        let is_comment = first.starts_with("# ") && (self.host == 0 || host.is_none());
        if is_comment
            || (is_label && is_total(first))
            || row.iter().map(key).eq(self.keys.iter().cloned())
        {
            return Ok(());
        }
        let named = self.keys.iter().rposition(|key| !key.is_empty()).map_or(0, |last| last + 1);
        if let Some(stray) = (named..row.len()).find_map(cell) {
            return refuse(format!("{stray:?} is under no heading"));
        }
        match host {
            None | Some("") => refuse(format!("it has nothing under {:?}", self.keys[self.host])),
            Some(host) if host.starts_with('#') || port(host).is_some() => Err(unclear(host)),
            Some(host)
                if row.iter().any(|it| key(it) == self.keys[self.host])
                    && !host.contains(char::is_numeric) =>
            {
                refuse("it is a header unlike the first".into())
            }
            Some(host) => {
                let port = self
                    .port
                    .and_then(cell)
                    .map(|it| port(unpadded(it)).unwrap_or(Err(bad_port(it))));
                let port = port.transpose()?;
                host_range::split(host, &[',']).try_for_each(|host| found(unpadded(host), port))
            }
        }
    }
}

fn reader(separator: Option<char>, text: &str) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(separator.unwrap_or(',') as u8);
    builder.from_reader(text.as_bytes())
}
