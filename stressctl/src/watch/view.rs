//! One frame of the live view, as lines of text.

use std::{
    cmp::Reverse,
    collections::HashMap,
    time::{Duration, Instant},
};

use ::console::{Style, style, truncate_str};
use stress_controller::{
    findings::{Finding, Severity},
    print::{Count, Nanos, printable},
    report::{Distribution, READY, Stats},
};

use super::board::{Board, State, Worker};

const BAR_WIDTH: usize = 20;
const NAME_CHARS: usize = 40;
const TEXT_CHARS: usize = 600;
/// The map gives way to this many lines of findings, and they have whatever it leaves.
const FINDING_LINES: usize = 5;

/// At most `height` lines, of at most `width` columns.
pub fn render(board: &Board, now: Instant, width: usize, height: usize) -> Vec<String> {
    let note = board.last_note.as_ref().map(|note| format!("; note: {note}")).unwrap_or_default();
    let footer = format!("Ctrl-C ends the run{note}");
    let mut lines = vec![title(board, now)];
    if board.measured_from.is_none() {
        lines.extend(starting(board));
    } else {
        lines.push(legend(board));
        lines.extend(rates(board).into_iter().take(height / 4));
        // Less the footer, and a gap over each of the map and the findings.
        let room = height.saturating_sub(lines.len() + 3);
        let wanted = board.findings.len().clamp(1, FINDING_LINES).min(room / 2);
        let map = map(&board.workers, width, room - wanted);
        let findings = findings(board, room.saturating_sub(map.len()));
        lines.extend([vec![String::new()], map, vec![String::new()], findings].concat());
    }
    lines.resize(height.saturating_sub(1), String::new());
    lines.push(style(footer).dim().to_string());
    lines.iter().map(|line| truncate_str(line, width, "").into()).collect()
}

/// Each worker's state, from the rarest, since that is the one that holds the others up.
fn starting(board: &Board) -> Vec<String> {
    let mut counts = HashMap::<_, usize>::new();
    board.starting.values().for_each(|state| *counts.entry(state.as_str()).or_default() += 1);
    let mut workers = Vec::from_iter(&board.starting);
    workers.sort_by_key(|(_, state)| (*state == READY, counts[state.as_str()]));
    let ready = counts.get(READY).unwrap_or(&0);
    let heading = [format!("{ready} of {} workers are ready", workers.len()), String::new()];
    let line = |(worker, state)| printable(&format!("{worker}: {state}"), TEXT_CHARS);
    heading.into_iter().chain(workers.into_iter().map(line)).collect()
}

fn clock(time: Duration) -> String {
    let seconds = time.as_secs();
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn title(board: &Board, now: Instant) -> String {
    let check = board.plan.check.as_ref();
    let name =
        style(check.map_or("stressctl".into(), |(_, level)| format!("{level} check"))).bold();
    let Some(from) = board.measured_from else { return format!("{name}  connecting") };
    let gone = now.saturating_duration_since(from);
    let step = match check {
        _ if now < from => "warming up",
        _ if board.plan.duration.is_some_and(|length| gone >= length) => "draining",
        Some((check, _)) => check.step_at(gone),
        None => "running",
    };
    let Some(length) = board.plan.duration else {
        return format!("{name}  {} gone  {step}", clock(gone));
    };
    let gone = Duration::from_secs(gone.min(length).as_secs());
    let bar = "=".repeat((BAR_WIDTH as f64 * gone.div_duration_f64(length)) as usize);
    format!("{name}  {} left  [{bar:BAR_WIDTH$}]  {step}", clock(length - gone))
}

/// Each has a shape of its own, for a terminal or an eye that tells no colours apart.
fn cell(state: State) -> String {
    let (shape, look) = match state {
        State::Pass | State::Running => ('o', Style::new().green()),
        State::Untested => ('.', Style::new()),
        State::Warning => ('!', Style::new().black().on_yellow()),
        State::Missing => ('?', Style::new().white().on_magenta()),
        State::Fail => ('X', Style::new().white().on_red()),
    };
    look.apply_to(shape).to_string()
}

fn legend(board: &Board) -> String {
    let counts = State::ALL.into_iter().zip(board.counts()).filter(|&(_, count)| count > 0).rev();
    let parts = counts.map(|(state, count)| {
        format!("   {} {} {}", cell(state), Count(count as u64), state.name())
    });
    format!("GPUs{}", String::from_iter(parts))
}

fn rates(board: &Board) -> Vec<String> {
    let rate = |rate: Option<f64>| match rate {
        Some(rate) if rate < 100.0 => format!("{rate:.1}/s"),
        Some(rate) => format!("{}/s", Count(rate.round() as u64)),
        None => "-".into(),
    };
    let p99 = |times: &Option<Distribution>| {
        times.as_ref().and_then(|it| it.p99).map_or("-".into(), |ns| Nanos(ns as f64).to_string())
    };
    let lane = |name, stats: &Stats, outcomes: [u64; 4]| {
        let busy = stats.efficiency.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
        let (rate, p99, errors) =
            (rate(stats.per_second), p99(&stats.e2e_ns), Count(outcomes[1..].iter().sum()));
        format!("{name:8} {rate:>12}  busy {busy:>4}  e2e p99 {p99:>7}  errors so far {errors}")
    };
    let (last, [loads, infers, _]) = (&board.last_interval, &board.totals);
    let mut lines = vec![
        lane("Infers", &last.infer, infers.outcomes),
        lane("loads", &last.load, loads.outcomes),
    ];
    lines.extend(last.requests.as_ref().zip(board.requests).map(|(it, [_, missed, dropped])| {
        let (offered, goodput) = (rate(it.offered_per_second), rate(it.goodput_per_second));
        let (p99, missed) = (p99(&it.latency_ns), Count(missed + dropped));
        format!("requests {offered:>12}  goodput {goodput}  p99 {p99}  missed so far {missed}")
    }));
    let mut tests = Vec::from_iter(&board.rates);
    tests.sort_by_key(|(_, (_, unit))| Reverse(unit));
    for alike in tests.chunk_by(|a, b| a.1.1 == b.1.1) {
        let figures = alike.iter().map(|(test, (value, _))| format!("  {test} {value:.1}"));
        lines.push(format!("{:8} median{}", alike[0].1.1, String::from_iter(figures)));
    }
    lines
}

/// Workers by name if they fit. If not, bare cells, and at last several GPUs to a cell.
fn map(workers: &[Worker], width: usize, height: usize) -> Vec<String> {
    if workers.is_empty() || width == 0 || height == 0 {
        return Vec::new();
    }
    let states =
        Vec::from_iter(workers.iter().map(|it| Vec::from_iter(it.states().map(|it| it.1))));
    let cells = |states: &[State]| String::from_iter(states.iter().copied().map(cell));
    let most = states.iter().map(Vec::len).max().unwrap_or(1);
    let names = short_names(workers);
    for name_width in [names.iter().map(|name| name.len() + 1).max().unwrap_or(0), 0] {
        let gap = if name_width > 0 { 2 } else { 1 };
        let across = (width + gap) / (name_width + most + gap);
        if across > 0 && workers.len().div_ceil(across) <= height {
            let blocks = names.iter().zip(&states).map(|(name, states)| {
                let padding = most - states.len();
                format!("{name:name_width$.name_width$}{}{:padding$}", cells(states), "")
            });
            return Vec::from_iter(blocks)
                .chunks(across)
                .map(|row| row.join(&" ".repeat(gap)))
                .collect();
        }
    }
    let states = states.concat();
    let rows = if states.len() <= width * height { height } else { (height - 1).max(1) };
    let each = states.len().div_ceil(width * rows);
    let worst = Vec::from_iter(states.chunks(each).filter_map(|some| some.iter().copied().max()));
    let caption = (each > 1).then(|| format!("each cell is the worst of {each} GPUs"));
    worst.chunks(width).map(cells).chain(caption).take(height).collect()
}

/// Without a port that all share, or else a host that all share.
fn short_names(workers: &[Worker]) -> Vec<String> {
    let parts = || workers.iter().map(|it| it.name.rsplit_once(':').unwrap_or((&it.name, "")));
    let (host, port) = parts().next().unwrap_or_default();
    let (has_one_host, has_one_port) =
        (parts().all(|it| it.0 == host), parts().all(|it| it.1 == port));
    let name = |(worker, (host, port)): (&Worker, (&str, &str))| match () {
        _ if worker.name.contains("://") => printable(&worker.name, NAME_CHARS),
        _ if has_one_port => printable(host, NAME_CHARS),
        _ if has_one_host => format!(":{port}"),
        _ => printable(&worker.name, NAME_CHARS),
    };
    workers.iter().zip(parts()).map(name).collect()
}

/// Failures first.
fn findings(board: &Board, height: usize) -> Vec<String> {
    let line = |finding: &Finding| {
        let kind = match finding.severity {
            Severity::Failure => style(format!("FAILURE {}", finding.kind)).red(),
            _ => style(format!("warning {}", finding.kind)).yellow(),
        };
        let place = match (&finding.worker, finding.gpu) {
            (Some(worker), Some(gpu)) => {
                let label = board.gpu(worker, gpu).map_or("", |gpu| &gpu.label);
                format!(" {worker} GPU {gpu}{label}")
            }
            (Some(worker), None) => format!(" {worker}"),
            (None, _) => String::new(),
        };
        format!("{kind}{}", printable(&format!("{place}: {}", finding.message), TEXT_CHARS))
    };
    let mut all = Vec::from_iter(&board.findings);
    all.sort_by_key(|finding| Reverse(finding.severity));
    let shown = if all.len() <= height { all.len() } else { height.saturating_sub(1) };
    let closing = match all.len() - shown {
        _ if all.is_empty() => Some("no findings so far".into()),
        0 => None,
        count if shown == 0 => Some(format!("{} findings", Count(count as u64))),
        more => Some(format!("and {} more", Count(more as u64))),
    };
    all.into_iter().take(shown).map(line).chain(closing).collect()
}

#[cfg(test)]
mod tests {
    use ::console::{measure_text_width, strip_ansi_codes};
    use serde_json::json;
    use stress_controller::{Observer, report::Interval};

    use super::*;
    use crate::watch::{Plan, board::SharedBoard};

    /// Workers of eight GPUs, of which the very last has failed, 20 s into a minute.
    fn frame(workers: usize, width: usize, height: usize) -> String {
        let plan = Plan { duration: Some(Duration::from_secs(60)), ..Default::default() };
        let (mut board, name) = (SharedBoard::new(plan), |index| format!("gpu{index:02}:12345"));
        let worker = |index| json!({"worker": name(index), "gpus": Vec::from_iter(0..8)});
        let fleet = json!({"workers": Vec::from_iter((1..=workers).map(worker)), "models": []});
        board.started(&serde_json::from_value(fleet).unwrap());
        let (mut interval, mut finding) =
            (Interval::default(), Finding::new("宽 \x1b[2J".repeat(50)));
        (finding.worker, finding.gpu) = (Some(name(workers)), Some(7));
        interval.findings.push(finding);
        board.interval(&interval);

        let board = board.read();
        let lines =
            render(&board, board.measured_from.unwrap() + Duration::from_secs(20), width, height);
        assert_eq!(lines.len(), height);
        assert!(
            lines.iter().all(|line| measure_text_width(line) <= width && !line.contains("\x1b[2J"))
        );
        strip_ansi_codes(&lines.join("\n")).into()
    }

    #[test]
    fn a_failed_gpu_shows_in_a_fleet_of_any_size() {
        for (workers, expected) in [
            (1, "\ngpu01 .......X\n"),
            (32, "\ngpu31 ........  gpu32 .......X\n"),
            (100, " ........ .......X\n"),
            (1000, "..X\neach cell is the worst of 7 GPUs\n"),
        ] {
            let frame = frame(workers, 79, 24);
            for part in [expected, "0:00:40 left", "X 1 fail", "FAILURE custom gpu"] {
                assert!(frame.contains(part), "{part:?} is not in:\n{frame}");
            }
        }
    }

    #[test]
    fn the_worker_that_holds_up_the_start_comes_first() {
        let mut board = SharedBoard::new(Plan::default());
        for (worker, state) in
            [("a", READY), ("b", "connecting"), ("c", "connecting"), ("d", "refused")]
        {
            board.starting(worker, state);
        }
        let frame = render(&board.read(), Instant::now(), 80, 8);
        assert_eq!(
            frame[1..7],
            [
                "1 of 4 workers are ready",
                "",
                "d: refused",
                "b: connecting",
                "c: connecting",
                "a: ready"
            ]
        );
    }

    #[test]
    fn a_frame_fits_any_terminal() {
        for width in [0, 1, 7, 40, 300] {
            (1..14).for_each(|height| drop(frame(40, width, height)));
        }
    }
}
