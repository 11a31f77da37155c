//! Reads NCCL's log, which is the only place where it says what it chose and why it failed.

use std::{
    collections::BTreeSet,
    env,
    io::{self, BufRead, BufReader, Read, Write},
};

use gpu_health::{
    collective::{Reply, SOCKETS},
    text::printable,
};

/// These three take the place of the user's. A file is flushed at each line, and a pipe is not.
pub const SETTINGS: [(&str, &str); 3] = [
    ("NCCL_DEBUG", "INFO"),
    ("NCCL_DEBUG_SUBSYS", "INIT,ENV,NET"),
    ("NCCL_DEBUG_FILE", "/dev/stdout"),
];
const LINE_BYTES: u64 = 4096;
const MOST_NAMES: usize = 16;
const NAME_CHARS: usize = 32;
const WARNING_CHARS: usize = 160;

#[derive(Debug, Default)]
pub struct Log {
    /// The network that it would use, and the one that its channels do.
    offered: Option<String>,
    network: Option<String>,
    is_direct: bool,
    /// What joins the node's own cards.
    local: BTreeSet<&'static str>,
    /// The adapters by NCCL's numbers, and the numbers that its channels use.
    adapters: Vec<String>,
    used: BTreeSet<usize>,
    is_forced: bool,
    first_warning: Option<String>,
}

impl Log {
    /// To the end. A user who set `NCCL_DEBUG` gets a copy.
    pub fn read(output: impl Read) -> Self {
        let (mut log, mut output, mut line) = (Self::default(), BufReader::new(output), Vec::new());
        let is_shown = env::var_os("NCCL_DEBUG").is_some();
        while matches!(output.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line), Ok(1..)) {
            let text = String::from_utf8_lossy(&line);
            if is_shown {
                let _ =
                    writeln!(io::stderr(), "{}", printable(text.trim_end(), LINE_BYTES as usize));
            }
            log.note(text.trim_end());
            line.clear();
        }
        log
    }

    fn note(&mut self, line: &str) {
        let (after, name) =
            (|mark| Some(line.split_once(mark)?.1), |text: &str| printable(text, NAME_CHARS));
        if let Some(warning) = after("NCCL WARN ") {
            self.first_warning.get_or_insert(printable(warning, WARNING_CHARS));
        } else if let Some(network) = after("Using network ") {
            self.offered = Some(name(network));
        } else if let Some(list) = after("NET/IB : Using ") {
            // Such as `[0]mlx5_0:1/IB [1]mlx5_1:1/RoCE [RO]; OOB eth0:10.0.0.1<0>`.
            let adapter = |word: &str| Some(name(word.split_once(']')?.1.split_once(':')?.0));
            self.adapters = list.split(' ').filter_map(adapter).take(4 * MOST_NAMES).collect();
        } else if let Some(way) = after(" via NET/") {
            // Such as `IB/3/GDRDMA`, or `IB/3(1)` through another card.
            let mut parts = way.split(['/', '(']);
            self.network = parts.next().map(name);
            self.used.extend(
                parts
                    .next()
                    .and_then(|it| it.parse().ok())
                    .filter(|&it: &usize| it < self.adapters.len()),
            );
            self.is_direct |= way.contains("GDRDMA");
        } else if let Some(way) = after(" via ") {
            self.local.extend(["P2P", "SHM"].into_iter().filter(|kind| way.starts_with(kind)));
        } else {
            // It says so of the settings in its own files too.
            let settings = [
                "NCCL_IB_DISABLE set by environment to 1",
                "NCCL_NET set by environment to Socket",
            ];
            self.is_forced |= settings.iter().any(|setting| line.contains(setting));
        }
    }

    pub fn complete(self, reply: Reply) -> Reply {
        match (reply, self.first_warning) {
            (Reply::Measured(mut measured), _) => {
                let local = Vec::from_iter(self.local).join(" and ");
                let direct = if self.is_direct { " with GPUDirect" } else { "" };
                let network = self.network.map(|name| name + direct);
                measured.transport =
                    network.or((!local.is_empty()).then_some(local)).or(self.offered);
                let is_set = |name, value: &str| {
                    env::var(name).is_ok_and(|it| it.eq_ignore_ascii_case(value))
                };
                measured.is_forced =
                    self.is_forced || is_set("NCCL_IB_DISABLE", "1") || is_set("NCCL_NET", SOCKETS);
                let ports =
                    self.used.iter().filter_map(|&number| self.adapters.get(number).cloned());
                measured.ports = ports.take(MOST_NAMES).collect();
                Reply::Measured(measured)
            }
            (Reply::Failed(why), Some(warning)) => Reply::Failed(format!("{why} ({warning})")),
            (other, _) => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(lines: &[&str]) -> (Option<String>, Vec<String>) {
        let text =
            String::from_iter(lines.iter().map(|line| format!("gpu1:7:9 [0] NCCL INFO {line}\n")));
        let Reply::Measured(it) =
            Log::read(text.as_bytes()).complete(Reply::Measured(Default::default()))
        else {
            unreachable!()
        };
        (it.transport, it.ports)
    }

    #[test]
    fn the_transport_is_that_of_the_channels() {
        let adapters = "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_3:1/RoCE [RO]; OOB eth0:192.0.2.1<0>";
        let local = "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM";
        let remote = "Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/1(2)/GDRDMA";
        assert_eq!(
            chosen(&[adapters, "Using network IB", local, remote]),
            (Some("IB with GPUDirect".into()), vec!["mlx5_3".into()])
        );
        // Nodes that NVLink joins use no network.
        assert_eq!(chosen(&["Using network Socket", local]), (Some("P2P".into()), vec![]));
        assert_eq!(chosen(&["Using network Socket"]).0.as_deref(), Some(SOCKETS));
    }
}
