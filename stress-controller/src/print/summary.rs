//! The closing summary. The verdict comes last, where a terminal leaves it in sight.

use std::fmt;

use super::{
    findings::{groups, paragraph},
    table::{Row, gpu_name, gpus_to_list, header, lines, name_width, requests_line, tokens_line},
    verdict::untested,
};
use crate::{
    report::{ActionCounts, Breakdown, Distribution, Summary, badness, worst},
    types::{Count, Nanos, Size, counting, or_dash, printable},
};

const LISTED_MODELS: usize = 16;

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gpus = counting(self.gpus.len() as u64, "GPU");
        writeln!(f, "Summary of {} measured on {gpus}\n", Nanos(self.measured_ns as f64))?;
        self.statistics(f)?;
        self.percentiles(f)?;
        self.turns(f)?;
        self.where_time_goes(f)?;
        self.totals(f)?;
        for group in groups(&self.findings) {
            writeln!(f)?;
            paragraph(f, &group, self, 5)?;
        }
        untested(f, self)?;
        write!(f, "\nverdict: {}", self.headline())
    }
}

impl Summary {
    fn statistics(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.gpus.len();
        let listed = worst(&self.gpus, gpus_to_list(count), |gpu| {
            (gpu.status, badness(&gpu.load, &gpu.infer))
        });
        let mut rows = vec![Row { name: "all GPUs".into(), load: &self.load, infer: &self.infer }];
        let models = self.models.iter().filter(|_| self.models.len() > 1).take(LISTED_MODELS);
        rows.extend(models.map(|model| Row {
            name: printable(&model.name, 60),
            load: &model.load,
            infer: &model.infer,
        }));
        let gpus = listed.iter().filter(|_| count > 1);
        rows.extend(gpus.map(|gpu| Row {
            name: gpu_name(&gpu.worker, gpu.gpu),
            load: &gpu.load,
            infer: &gpu.infer,
        }));

        let width = name_width(&rows);
        writeln!(f, "{}", header(width))?;
        lines(&rows, width).iter().try_for_each(|line| writeln!(f, "{line}"))?;
        if listed.len() < count {
            writeln!(f, "(the worst {} of {} GPUs are listed)", listed.len(), Count(count as u64))?;
        }
        Ok(())
    }

    fn percentiles(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (requests, tokens) = (self.requests.as_ref(), self.tokens.as_ref());
        let rows = [
            ("load device", self.load.exec_ns.as_ref()),
            ("load e2e", self.load.e2e_ns.as_ref()),
            ("infer device", self.infer.exec_ns.as_ref()),
            ("infer e2e", self.infer.e2e_ns.as_ref()),
            ("TTFT", tokens.and_then(|tokens| tokens.ttft_ns.as_ref())),
            ("TPOT", tokens.and_then(|tokens| tokens.tpot_ns.as_ref())),
            ("ITL", tokens.and_then(|tokens| tokens.itl_ns.as_ref())),
            ("request latency", requests.and_then(|requests| requests.latency_ns.as_ref())),
            ("pacing lag", requests.and_then(|requests| requests.lag_ns.as_ref())),
        ];
        let cells = |times: &Distribution| {
            let &Distribution { min, p50, p90, p95, p99, p999, max, .. } = times;
            [Some(min), p50, p90, p95, p99, p999, Some(max)].map(|ns| ns.map(|ns| ns as f64))
        };
        grid(
            f,
            "percentiles",
            ["min", "p50", "p90", "p95", "p99", "p99.9", "max"],
            rows.map(|(name, times)| (name, times.map(cells))),
        )
    }

    fn turns(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(tokens) = self.tokens.as_ref().filter(|it| !it.turns.is_empty()) else {
            return Ok(());
        };
        let line = |name: String, cells: [String; 6]| {
            format!("{name:15}{}", cells.map(|cell| format!(" {cell:>8}")).concat())
        };
        let columns = ["answers", "prompt", "cached", "mean", "p50", "p99"];
        writeln!(f, "\n{}", line("TTFT by turn".into(), columns.map(String::from)))?;
        for turn in &tokens.turns {
            let time = |pick: fn(&Distribution) -> Option<f64>| {
                or_dash(turn.ttft_ns.as_ref().and_then(pick).map(Nanos))
            };
            let (prompt, cached) = turn.mean_prompt();
            let cells = [
                Count(turn.answers).to_string(),
                or_dash(prompt.map(|tokens| Count(tokens.round() as u64))),
                or_dash(cached.map(|share| format!("{:.0}%", 100.0 * share))),
                time(|it| Some(it.mean)),
                time(|it| Some(it.p50? as f64)),
                time(|it| Some(it.p99? as f64)),
            ];
            writeln!(f, "{}", line(turn.turn.to_string(), cells))?;
        }
        Ok(())
    }

    fn where_time_goes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = |parts: &Breakdown| {
            [
                parts.network_ns,
                parts.queue_ns,
                parts.input_copy_ns,
                Some(parts.exec_ns),
                parts.output_copy_ns,
            ]
        };
        let rows = [("load", &self.breakdown.load), ("infer", &self.breakdown.infer)]
            .map(|(name, parts)| (name, parts.as_ref().map(cells)));
        grid(f, "mean e2e is", ["network", "queue", "copy in", "device", "copy out"], rows)
    }

    fn token_totals(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(tokens) = &self.tokens else { return Ok(()) };
        if tokens.is_streamed() {
            writeln!(f, "{}", tokens_line(tokens))?;
        }
        let [input, output] = [tokens.input, tokens.output].map(|sum| or_dash(sum.map(Count)));
        let answers = counting(tokens.answers, "answer");
        writeln!(f, "the server counted: {input} tokens in and {output} out, in {answers}")?;
        if tokens.abandoned > 0 {
            let streams = counting(tokens.abandoned, "stream");
            writeln!(f, "abandoned: {streams}, on purpose; they are among the lost")?;
        }
        let watched = self.gpus.iter().filter_map(|gpu| Some((gpu, gpu.pressure.as_ref()?)));
        for (gpu, pressure) in watched.take(LISTED_MODELS) {
            writeln!(
                f,
                "pressure on {}: most in its queue {}, most of its KV cache {}, preemptions {}",
                printable(&gpu.worker, 60),
                or_dash(pressure.queue_max),
                or_dash(pressure.kv_cache_max.map(|share| format!("{:.0}%", 100.0 * share))),
                or_dash(pressure.preemptions.map(Count))
            )?;
        }
        Ok(())
    }

    fn totals(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ActionCounts { sent, succeeded, failed, timed_out, lost, late, shed } = self.actions;
        let [sent, succeeded, failed, timed_out, lost, late] =
            [sent, succeeded, failed, timed_out, lost, late].map(Count);
        writeln!(
            f,
            "\nactions: {sent} sent; {succeeded} succeeded, {failed} failed, {timed_out} timed out, {lost} lost; {late} late results"
        )?;
        if shed > 0 {
            writeln!(f, "shed: {} of the failed were turned away under load", Count(shed))?;
        }
        let cached = self.models.iter().filter_map(|it| Some((&it.name, it.infer.cache_hit_rate?)));
        for (name, share) in cached.take(LISTED_MODELS) {
            let (name, percent) = (printable(name, 60), 100.0 * share);
            writeln!(f, "response cache: it answered {percent:.1}% of the Infers of {name}")?;
        }
        if let Some(requests) = &self.requests {
            writeln!(f, "{}", requests_line(requests))?;
            if requests.offered > 0 {
                // Rounded down, so that 100% means all.
                let percent = (1e4 * requests.met as f64 / requests.offered as f64).floor() / 1e2;
                let (met, offered) = (Count(requests.met), Count(requests.offered));
                writeln!(f, "met: {met} of {offered} requests ({percent}%)")?;
            }
            if requests.served < requests.offered {
                writeln!(
                    f,
                    "latency leaves out the {} requests that were never served",
                    Count(requests.offered - requests.served)
                )?;
            }
        }
        self.token_totals(f)?;
        let checked = || self.gpus.iter().filter_map(|gpu| gpu.outputs_checked);
        if let (Some(least), Some(most)) = (checked().min(), checked().max()) {
            writeln!(
                f,
                "outputs checked: {} in all, from {} to {} on a GPU",
                Count(checked().sum()),
                Count(least),
                Count(most)
            )?;
        }
        for memory in self.memory.iter().take(LISTED_MODELS) {
            let (Some(first), Some(last)) = (memory.samples.first(), memory.samples.last()) else {
                continue;
            };
            let growth =
                memory.bytes_per_reload.map(|bytes| format!("; of late {} a reload", Size(bytes)));
            writeln!(
                f,
                "memory of {} ({}): {} after unload {}, {} after unload {}{}",
                printable(&memory.worker, 60),
                printable(&memory.source, 60),
                Size(first.bytes as f64),
                Count(first.unload),
                Size(last.bytes as f64),
                Count(last.unload),
                growth.unwrap_or_default()
            )?;
        }
        for (name, value) in &self.figures {
            writeln!(f, "{}: {value}", printable(name, 100))?;
        }
        if let Some(usage) = &self.controller {
            let cpu = Nanos((usage.cpu_user_ns + usage.cpu_system_ns) as f64);
            writeln!(f, "this process: {cpu} of CPU, {} MiB at most", usage.max_rss_bytes >> 20)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {}", printable(note, 1000)))
    }
}

type GridRow<'a, const COLUMNS: usize> = (&'a str, Option<[Option<f64>; COLUMNS]>);

/// A small table of times. Rows without figures are left out, and so is a table without rows.
fn grid<const COLUMNS: usize, const ROWS: usize>(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    columns: [&str; COLUMNS],
    rows: [GridRow<'_, COLUMNS>; ROWS],
) -> fmt::Result {
    if rows.iter().all(|(_, cells)| cells.is_none()) {
        return Ok(());
    }
    let line = |name: &str, cells: [String; COLUMNS]| {
        format!("{name:15}{}", cells.map(|cell| format!(" {cell:>8}")).concat())
    };
    writeln!(f, "\n{}", line(title, columns.map(String::from)))?;
    for (name, cells) in rows {
        if let Some(cells) = cells {
            writeln!(f, "{}", line(name, cells.map(|ns| or_dash(ns.map(Nanos)))))?;
        }
    }
    Ok(())
}
