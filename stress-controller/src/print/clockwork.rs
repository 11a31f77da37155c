//! The lines of Clockwork's stress controller.

use std::fmt::Write;

use crate::report::{GpuInterval, Interval, Stats};

pub(super) fn render(interval: &Interval) -> String {
    let mut text = String::new();
    interval.gpus.iter().for_each(|gpu| line(&mut text, "LoadWeights", gpu, &gpu.load));
    interval.gpus.iter().for_each(|gpu| line(&mut text, "Infer", gpu, &gpu.infer));
    text
}

/// The format has no way to say "unknown" but 0, which is what Clockwork prints too.
fn line(text: &mut String, action: &str, gpu: &GpuInterval, stats: &Stats) {
    let _ = write!(text, "{action} W{} GPU{} errors={} ", gpu.worker_index, gpu.gpu, stats.errors);
    let Some(e2e) = &stats.e2e_ns else { return text.push_str("throughput=0\n") };
    let (min, max, mean) =
        stats.exec_ns.as_ref().map_or((0, 0, 0.0), |exec| (exec.min, exec.max, exec.mean));
    let [profiled, throughput, efficiency] =
        [stats.profiled_ns, stats.per_second, stats.efficiency].map(Option::unwrap_or_default);
    let _ = writeln!(
        text,
        "profiled={profiled:.0} min={min} max={max} mean={mean:.2} e2e={:.2} e2emax={} throughput={throughput:.2} efficiency={efficiency:.2}",
        e2e.mean, e2e.max
    );
}
