//! `stressctl logs`, and the reading of logs for the other commands.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use super::{stop, store::Trial};
use crate::{
    Failure, Status,
    messages::{print, try_print},
};

const LONGEST_LINE: u64 = 1 << 16;
const TAIL_BYTES: u64 = 1 << 20;
const QUOTED_LINES: usize = 10;
const QUOTED_WIDTH: usize = 400;
const CONTROLLER_CHECK: Duration = Duration::from_secs(3);

/// Prints the logs that `only` names, from their last `tail` lines, and with `follow` until the end.
pub fn logs(
    trial: &Trial,
    only: Option<&str>,
    tail: Option<usize>,
    follow: bool,
) -> Result<Status, Failure> {
    let mut logs = Vec::new();
    for (name, path) in chosen(trial, only)? {
        let offset = tail.and_then(|lines| tail_offset(&path, lines).ok()).unwrap_or(0);
        logs.push((name, Follower { path, offset }));
    }
    let (is_alone, mut last_shown) = (logs.len() == 1, None);
    let mut checked = Instant::now();
    let mut is_last_round = !follow || !stop::has_controller(trial)?;
    loop {
        for (number, (name, log)) in logs.iter_mut().enumerate() {
            let heading = || {
                if !is_alone && last_shown.replace(number) != Some(number) {
                    print(format!("==> {name} <=="));
                }
            };
            if log.print_new_lines(is_last_round, heading).is_err() {
                return Ok(Status::Passed);
            }
        }
        if is_last_round {
            return Ok(Status::Passed);
        }
        thread::sleep(Duration::from_millis(500));
        if checked.elapsed() >= CONTROLLER_CHECK {
            (is_last_round, checked) = (!stop::has_controller(trial)?, Instant::now());
        }
    }
}

/// The controller's comes last, where a reader looks first.
fn chosen(trial: &Trial, only: Option<&str>) -> Result<Vec<(String, PathBuf)>, Failure> {
    let groups = &trial.plan.experiment.groups;
    let is_chosen = |name: &str| only.is_none_or(|only| only == name);
    let mut logs = Vec::new();
    for (group, index) in trial.workers() {
        let name = trial.worker_name(group, index);
        if is_chosen(&name) || is_chosen(&groups[group].name) {
            logs.push((name, trial.worker_log(group, index)));
        }
    }
    for share in (0..trial.controllers()).filter(|_| trial.controllers() > 1) {
        let name = format!("controller/{share}");
        logs.extend(is_chosen(&name).then(|| (name, trial.share_log(share))));
    }
    logs.extend(is_chosen("controller").then(|| ("controller".into(), trial.controller_log())));
    if logs.is_empty() {
        let names: Vec<_> = groups.iter().map(|group| &group.name).collect();
        return Err(Failure::bad_input(format!(
            "--only: expected controller, a group of {names:?}, or GROUP/INDEX counting from 0"
        )));
    }
    Ok(logs)
}

pub struct Follower {
    pub path: PathBuf,
    pub offset: u64,
}

impl Follower {
    /// Prints the lines added since the last call. Fails only if stdout does.
    pub fn print_new_lines(&mut self, is_final: bool, mut before: impl FnMut()) -> io::Result<()> {
        // Opened anew each time, since NFS shows another node's writes only on open.
        let Ok(mut file) = File::open(&self.path) else { return Ok(()) };
        let length = file.metadata().map_or(0, |metadata| metadata.len());
        let _ = file.seek(SeekFrom::Start(self.offset));
        let mut reader = BufReader::new(file.take(length.saturating_sub(self.offset)));
        let mut line = Vec::new();
        while let Ok(size @ 1..) = reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
            if !(is_final || line.ends_with(b"\n") || size as u64 == LONGEST_LINE) {
                break;
            }
            before();
            self.offset += size as u64;
            let text = String::from_utf8_lossy(&line);
            try_print(text.trim_end_matches(['\r', '\n']))?;
            line.clear();
        }
        Ok(())
    }
}

fn tail_offset(path: &Path, lines: usize) -> io::Result<u64> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    let (mut end, mut wanted) = (length.saturating_sub(1), lines);
    while wanted > 0 && end > 0 {
        let start = file.seek(SeekFrom::Start(end.saturating_sub(TAIL_BYTES)))?;
        let mut block = vec![0; (end - start) as usize];
        file.read_exact(&mut block)?;
        for (at, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            wanted -= 1;
            if wanted == 0 {
                return Ok(start + at as u64 + 1);
            }
        }
        end = start;
    }
    Ok(if lines == 0 { length } else { 0 })
}

/// The end of a log, indented to sit under a line about its writer.
pub fn quoted_tail(path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|mut file| {
        file.seek(SeekFrom::Start(tail_offset(path, QUOTED_LINES)?))?;
        file.take(TAIL_BYTES).read_to_end(&mut bytes)
    });
    let quote = |line: &str| format!("  | {}", line.chars().take(QUOTED_WIDTH).collect::<String>());
    let lines: Vec<_> = String::from_utf8_lossy(&bytes).lines().map(quote).collect();
    if lines.is_empty() { "  (it has written no log)".into() } else { lines.join("\n") }
}
