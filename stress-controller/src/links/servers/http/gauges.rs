//! Reads how much memory a server holds, from its Prometheus page or its processes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use procfs::process::{Process, all_processes};
use tokio::time::{Instant, sleep, timeout};

use super::client::Client;
use crate::types::{Gauge, GaugeError, Readings};

/// Triton refreshes its gauges every 2 s.
const REFRESH_WITHIN: Duration = Duration::from_millis(2500);
const REFRESH_POLL: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Gauges {
    pub page: Option<Client>,
    pub tree: Option<Arc<Mutex<ProcessTree>>>,
}

impl Gauges {
    pub fn are_given(&self) -> bool {
        self.page.is_some() || self.tree.is_some()
    }

    /// With `fresh`, waits for figures that were taken after this call began.
    pub async fn read(&self, fresh: bool) -> Result<Readings, GaugeError> {
        let mut readings = Readings::new();
        if let Some(page) = &self.page {
            readings = self.scrape(page).await?;
            let (stale, until) = (readings.clone(), Instant::now() + REFRESH_WITHIN);
            let lags = fresh && stale.iter().any(|&(gauge, _)| gauge != Gauge::Process);
            while lags && readings == stale && Instant::now() < until {
                sleep(REFRESH_POLL).await;
                readings = self.scrape(page).await?;
            }
        }
        if let Some(tree) = self.tree.clone() {
            let bytes = tokio::task::spawn_blocking(move || tree.lock().bytes()).await;
            readings.push((
                Gauge::ProcessTree,
                bytes.map_err(|error| GaugeError::Processes(error.to_string()))??,
            ));
        }
        Ok(readings)
    }

    async fn scrape(&self, page: &Client) -> Result<Readings, GaugeError> {
        let text = read_page(page, "").await?;
        let read = |gauge: Gauge| Some((gauge, sum(&text, gauge.name())?));
        let process = read(Gauge::Process);
        // The whole machine's memory is a last resort, since everything else on it is noise.
        let machine = read(Gauge::Machine).filter(|_| process.is_none() && self.tree.is_none());
        let readings: Readings =
            [process, read(Gauge::Gpu), machine].into_iter().flatten().collect();
        if readings.is_empty() && self.tree.is_none() {
            let names = [Gauge::Process, Gauge::Gpu, Gauge::Machine].map(Gauge::name).join(", ");
            return Err(GaugeError::Page(format!("has none of {names}")));
        }
        Ok(readings)
    }
}

pub(crate) async fn read_page(page: &Client, query: &str) -> Result<String, GaugeError> {
    let text = timeout(TIMEOUT, page.get(query))
        .await
        .map_err(|_| GaugeError::Page("does not answer".into()))?
        .map_err(|error| GaugeError::Page(format!("cannot be read: {error}")))?;
    Ok(String::from_utf8_lossy(&text).into())
}

/// A metric, for each set of its labels.
pub(crate) fn values(page: &str, metric: &str) -> impl Iterator<Item = f64> {
    page.lines().filter_map(move |line| {
        let rest = line.strip_prefix(metric).filter(|rest| rest.starts_with(['{', ' ', '\t']))?;
        let value: f64 = rest.rsplit('}').next()?.split_whitespace().next()?.parse().ok()?;
        value.is_finite().then_some(value)
    })
}

fn sum(page: &str, metric: &str) -> Option<u64> {
    values(page, metric).reduce(|a, b| a + b).map(|bytes| bytes as u64)
}

/// A process and its descendants, including those that it has since orphaned.
pub(crate) struct ProcessTree {
    root: u32,
    /// Each one's id and start time, since ids are reused.
    members: HashSet<(u32, u64)>,
}

impl ProcessTree {
    pub fn new(root: u32) -> Self {
        Self { root, members: HashSet::new() }
    }

    fn bytes(&mut self) -> Result<u64, GaugeError> {
        let processes =
            all_processes().map_err(|error| GaugeError::Processes(error.to_string()))?;
        let (mut children, mut waiting) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for stat in processes.filter_map(|process| process.ok()?.stat().ok()) {
            let (pid, parent, started) = (stat.pid as u32, stat.ppid as u32, stat.starttime);
            children.entry(parent).or_default().push((pid, started));
            if self.members.contains(&(pid, started))
                || (self.members.is_empty() && pid == self.root)
            {
                waiting.push((pid, started));
            }
        }
        if !waiting.iter().any(|&(pid, _)| pid == self.root) || held_bytes(self.root).is_none() {
            return Err(GaugeError::NoProcess(self.root));
        }
        self.members.clear();
        // A shell that is named may be this process's parent too.
        while let Some(process) = waiting.pop() {
            let is_ours = process.0 == std::process::id() && process.0 != self.root;
            if !is_ours && self.members.insert(process) {
                waiting.extend(children.remove(&process.0).unwrap_or_default());
            }
        }
        Ok(self.members.iter().filter_map(|&(pid, _)| held_bytes(pid)).sum())
    }
}

/// Pages of files are left out, since the kernel takes those back when it likes.
fn held_bytes(pid: u32) -> Option<u64> {
    let status = Process::new(pid.try_into().ok()?).ok()?.status().ok()?;
    let held = status.rssanon.map(|anonymous| anonymous + status.rssshmem.unwrap_or(0));
    Some(1024 * (held.or(status.vmrss)? + status.vmswap.unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_is_summed_over_its_labels_and_not_mistaken_for_a_longer_name() {
        let page = "# HELP m 7\nm{gpu=\"a} 9\"} 1.5e3 1700000000\r\nm 20\nm_total 5\nm{} NaN\n";
        assert_eq!((sum(page, "m"), sum(page, "n")), (Some(1520), None));
    }
}
