//! The hosts that need attention, as ranges that `scontrol` and `pdsh` take.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use gpu_health::facts::key;
use stress_controller::{
    print::printable,
    report::{GpuStatus, Summary},
};

use crate::cards::Card;

/// The longest name that DNS allows.
const NAME_CHARS: usize = 253;
/// From the least grave.
const TITLES: [&str; 3] = ["hosts with untested GPUs", "hosts with warnings", "bad hosts"];

/// A line for each kind of trouble that there is, with the bad hosts last. A host is in one only.
pub fn lines(summary: &Summary) -> Vec<String> {
    let cards = Card::all(summary);
    // A GPU that is missing cannot say which host it is in, but its neighbours can.
    let own_names: HashMap<_, _> =
        cards.iter().filter_map(|card| Some((card.worker, card.fact(key::HOST)?))).collect();
    let mut gravest = BTreeMap::new();
    for card in &cards {
        let title = match card.status {
            GpuStatus::Fail => 2,
            _ if card.findings.iter().any(|it| it.status() == GpuStatus::Warning) => 1,
            GpuStatus::Untested => 0,
            _ => continue,
        };
        let host = name(card.worker, own_names.get(card.worker).copied());
        gravest.entry(host).and_modify(|known| *known = title.max(*known)).or_insert(title);
    }
    let line = |(index, title)| {
        let hosts = gravest.iter().filter(|&(_, &known)| known == index).map(|(&host, _)| host);
        Some(range(hosts)).filter(|it| !it.is_empty()).map(|hosts| format!("{title}: {hosts}"))
    };
    TITLES.into_iter().enumerate().filter_map(line).collect()
}

/// The line for workers that kept a run from starting.
pub fn unreachable_line(workers: &[(String, String)]) -> String {
    format!("{}: {}", TITLES[2], range(workers.iter().map(|(worker, _)| name(worker, None))))
}

/// The name in a worker's address. Where that is no name of a node, the one that the worker gave.
pub(crate) fn name<'a>(worker: &'a str, own_name: Option<&'a str>) -> &'a str {
    let address = worker.split_once("://").map_or(worker, |(_, rest)| rest);
    let address = address.split('/').next().unwrap_or(address);
    let host = match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, _)) => host,
        None if address.parse::<IpAddr>().is_ok() => address,
        None => address.rsplit_once(':').map_or(address, |(host, _)| host),
    };
    // It will be pasted into a command.
    let is_plain = |name: &&str| {
        name.len() <= NAME_CHARS
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let is_nameless = host == "localhost" || host.parse::<IpAddr>().is_ok();
    own_name.filter(|_| is_nameless).filter(is_plain).unwrap_or(host)
}

/// Such as `gpu[01-03,17]`. Only a number that ends a name is folded, since older Slurms refuse text
/// after a bracket.
pub fn range<'a>(hosts: impl Iterator<Item = &'a str>) -> String {
    let mut by_prefix = BTreeMap::<_, BTreeSet<_>>::new();
    for host in hosts {
        let (prefix, digits) =
            host.split_at(host.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match digits.parse::<u32>().ok().filter(|_| !prefix.is_empty() && !host.contains(':')) {
            Some(number) => {
                by_prefix.entry((prefix, true)).or_default().insert((digits.len(), number))
            }
            None => by_prefix.insert((host, false), BTreeSet::new()).is_none(),
        };
    }
    let spelled = |(width, number): (usize, u32)| format!("{number:0width$}");
    let group = |((prefix, _), numbers): ((&str, _), BTreeSet<_>)| {
        let (prefix, numbers) = (printable(prefix, NAME_CHARS), Vec::from_iter(numbers));
        let follows = |&(width, number): &(usize, u32), next: &(usize, u32)| {
            number.checked_add(1).is_some_and(|number| spelled((width, number)) == spelled(*next))
        };
        let runs = numbers.chunk_by(follows).map(|run| match *run {
            [first, .., last] => format!("{}-{}", spelled(first), spelled(last)),
            _ => spelled(run[0]),
        });
        let runs = Vec::from_iter(runs).join(",");
        if numbers.len() > 1 { format!("{prefix}[{runs}]") } else { prefix + &runs }
    };
    Vec::from_iter(by_prefix.into_iter().map(group)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_fold_into_ranges_that_keep_their_zeros() {
        for (hosts, expected) in [
            ("gpu03 gpu01 gpu02 gpu17 gpu02", "gpu[01-03,17]"),
            ("gpu09 gpu10 n9 n10 n11", "gpu[09-10],n[9-11]"),
            ("n1 n02 n003 n", "n,n[1,02,003]"),
            ("r1n1 r1n2 r2n1 login", "login,r1n[1-2],r2n1"),
            ("a1.rack a2.rack", "a1.rack,a2.rack"),
            ("10.0.0.9 10.0.0.10 ::1 ::2", "10.0.0.[9-10],::1,::2"),
            ("n4294967295 n99999999999 7 8", "7,8,n4294967295,n99999999999"),
        ] {
            assert_eq!(range(hosts.split(' ')), expected);
        }
    }

    #[test]
    fn a_worker_names_its_host_only_where_its_address_does_not() {
        for (worker, own_name, expected) in [
            ("gpu01:12345", Some("gpu01.rack"), "gpu01"),
            ("gpu01", None, "gpu01"),
            ("10.0.0.1:7", Some("gpu01"), "gpu01"),
            ("localhost", Some("gpu01"), "gpu01"),
            ("10.0.0.1:7", Some("x;reboot"), "10.0.0.1"),
            ("10.0.0.1:7", Some("-R"), "10.0.0.1"),
            ("[::1]:7", None, "::1"),
            ("fe80::2", None, "fe80::2"),
            ("https://gateway:8443/a:b", None, "gateway"),
        ] {
            assert_eq!(name(worker, own_name), expected);
        }
    }
}
