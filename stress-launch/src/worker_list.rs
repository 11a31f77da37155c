//! Turns `--workers` and `--nodes` into addresses and names: ranges, `dns:` and `@file`.

mod file;
mod sheet;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashSet},
    net::{SocketAddr, ToSocketAddrs},
};

use stress_controller::{Endpoint, print::counting};

use crate::{Failure, experiment::MAX_WORKERS as MAX_NODES, host_range, messages::say};

const MAX_FILE_MIB: u64 = 16;
/// As many as a controller takes. Each needs far more memory than its few bytes in the file.
const MAX_WORKERS: usize = 100_000;
const MAX_ADDRESS_BYTES: usize = 8192;
const TOO_LARGE: &str = "a list can have 100,000 workers, and 8,192 bytes in an address";

pub fn resolve(arguments: &[String]) -> Result<Vec<Endpoint>, Failure> {
    gather(arguments, true, |text| text.parse().map_err(Failure::bad_input))
}

/// Machines, each once: `host` or `user@host`. A sheet's ports, which are workers', are left out.
pub fn nodes(arguments: &[String]) -> Result<Vec<String>, Failure> {
    let mut nodes = gather(arguments, false, |text| {
        let (host, is_plain) = (node_name(text), |c: char| c.is_ascii_graphic() && c != '/');
        let is_host = host.parse::<Endpoint>().is_ok() && host_of(host) == host;
        // With a leading dash, ssh would read an option.
        match is_host
            && text.chars().all(is_plain)
            && ![text, host].iter().any(|it| it.starts_with('-'))
        {
            true => Ok(text.to_owned()),
            false => Err(Failure::bad_input(format!(
                "{text:?} is not a node: write host or user@host, and any port in ~/.ssh/config"
            ))),
        }
    })?;
    let mut seen = HashSet::new();
    nodes.retain(|node| seen.insert(node_name(node).to_ascii_lowercase()));
    if nodes.len() > MAX_NODES as usize {
        return Err(Failure::bad_input(format!("the limit is {MAX_NODES} nodes")));
    }
    Ok(nodes)
}

/// What results call a node: its name without any user.
pub fn node_name(node: &str) -> &str {
    node.rsplit('@').next().unwrap_or(node)
}

/// A worker's address without its port.
pub fn host_of(worker: &str) -> &str {
    match (worker.strip_prefix('['), worker.split_once(':')) {
        (Some(bracketed), _) => bracketed.split(']').next().unwrap_or(worker),
        (None, Some((host, port))) if !port.contains(':') => host,
        _ => worker,
    }
}

struct List<T, F> {
    items: Vec<T>,
    has_ports: bool,
    parse: F,
}

fn gather<T>(
    arguments: &[String],
    has_ports: bool,
    parse: impl Fn(&str) -> Result<T, Failure>,
) -> Result<Vec<T>, Failure> {
    let mut list = List { items: Vec::new(), has_ports, parse };
    let entries = arguments.iter().flat_map(|argument| host_range::split(argument, &[',']));
    for entry in entries.map(str::trim).filter(|entry| !entry.is_empty()) {
        match entry.strip_prefix('@') {
            Some(path) => list.add_file(path).map_err(|error| error.about(format!("{path:?}")))?,
            None => list.add(entry)?,
        }
    }
    // Falling back on the simulator would let `--workers "$UNSET"` pass a fleet that it never saw.
    if list.items.is_empty() && !arguments.is_empty() {
        return Err(Failure::bad_input("the list is empty"));
    }
    Ok(list.items)
}

impl<T, F: Fn(&str) -> Result<T, Failure>> List<T, F> {
    fn add_file(&mut self, path: &str) -> Result<(), Failure> {
        let text =
            clockwork_io::text::read(path.as_ref(), MAX_FILE_MIB).map_err(Failure::bad_input)?;
        // A hostfile names a host for each slot, and a sheet may have a row for each GPU.
        let (mut seen, before) = (HashSet::new(), self.items.len());
        file::read(&text, |host, port| {
            let entry = match port.filter(|_| self.has_ports) {
                None => host.to_owned(),
                Some(port) if host.parse::<std::net::Ipv6Addr>().is_ok() => {
                    format!("[{host}]:{port}")
                }
                Some(port) => format!("{host}:{port}"),
            };
            if seen.insert(entry.clone()) { self.add(&entry) } else { Ok(()) }
        })?;
        let count = self.items.len() - before;
        if count == 0 {
            return Err(Failure::bad_input("it lists no worker"));
        }
        say(format!("read {} from {path:?}", counting(count as u64, "host")));
        Ok(())
    }

    fn add(&mut self, entry: &str) -> Result<(), Failure> {
        let too_large = || Failure::bad_input(TOO_LARGE);
        if entry.len() > MAX_ADDRESS_BYTES {
            return Err(too_large());
        }
        let room = MAX_WORKERS.saturating_sub(self.items.len());
        for name in host_range::expand(entry, room)?.ok_or_else(too_large)? {
            // `dns:80` is a host and its port.
            match name.strip_prefix("dns:").filter(|rest| rest.parse::<u16>().is_err()) {
                None => self.items.push((self.parse)(&name)?),
                Some(name) => {
                    for address in look_up(name)? {
                        let (whole, ip) = (address.to_string(), address.ip().to_string());
                        self.items.push((self.parse)(if self.has_ports { &whole } else { &ip })?);
                    }
                }
            }
        }
        Ok(())
    }
}

/// In order, since a name server rotates its answers.
fn look_up(name: &str) -> Result<BTreeSet<SocketAddr>, Failure> {
    name.parse::<Endpoint>().map_err(Failure::bad_input)?;
    let found = match host_of(name) == name {
        true => (name, clockwork_proto::DEFAULT_PORT).to_socket_addrs(),
        false => name.to_socket_addrs(),
    };
    let cannot = |error| Failure::could_not_start(format!("cannot look up dns:{name}: {error}"));
    Ok(found.map_err(cannot)?.collect())
}
