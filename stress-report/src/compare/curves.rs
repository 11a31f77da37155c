//! Two sweeps of concurrency side by side, point by point.

use std::{io, path::Path};

use super::{Comparison, row};
use crate::{
    Curve, Error,
    curve::page::render_both,
    report::page::{rate, text},
    stored::folder_of,
};

impl Comparison {
    pub(super) fn add_curves(&mut self, paths: [&Path; 2], tolerance: f64) -> Result<(), Error> {
        let curves @ [before, after] = &[Curve::read(paths[0])?, Curve::read(paths[1])?];
        self.add_settings(&before.settings, &after.settings);
        let in_tokens = curves.iter().all(Curve::counts_tokens);
        let unit = if in_tokens { "output tokens" } else { "requests" };
        self.lines.push(row(unit, ["A", "B", "change", ""], ""));
        let mut counts =
            Vec::from_iter(curves.iter().flat_map(|it| &it.points).map(|it| it.concurrency));
        counts.sort_unstable();
        counts.dedup();
        let (mut worse, mut has_pair) = (Vec::new(), false);
        for count in counts {
            let points = curves.each_ref().map(|curve| curve.point(Some(count)));
            let [a, b] = points.map(|point| point?.throughput(in_tokens));
            let mut judged = "not judged".to_owned();
            if points.iter().all(Option::is_some) {
                // As runs, whose intervals tell how much of a change is noise.
                let (mut runs, folders) =
                    (Self::empty(), paths.map(|it| Curve::point_folder(folder_of(it), count)));
                runs.add_runs([&folders[0], &folders[1]], tolerance)?;
                has_pair = true;
                judged = match runs.is_worse() {
                    true => format!("WORSE: {}", runs.worse.join(", ")),
                    false if b < a.map(|rate| rate * (1.0 - tolerance)) => "within noise".into(),
                    false => "no worse".into(),
                };
                worse.extend(runs.is_worse().then(|| format!("concurrency {count}")));
            }
            let change = a
                .filter(|&a| a > 0.0)
                .zip(b)
                .map(|(a, b)| format!("{:+.1}%", 100.0 * (b / a - 1.0)));
            let cells = [&*rate(a), &rate(b), change.as_deref().unwrap_or("-"), ""];
            self.lines.push(row(&format!("concurrency {count}"), cells, &judged));
        }
        if !has_pair {
            let problem =
                "it has no concurrency in common with A; give both sweeps the same --counts";
            return Err(Error::reading(paths[1])(io::Error::other(problem)));
        }
        if before.best.is_some() && after.percentile.is_some() && after.best.is_none() {
            worse.push("no point within the SLO".into());
        }
        for (name, curve) in ["A", "B"].into_iter().zip(curves) {
            self.lines.push(String::new());
            self.lines
                .extend(curve.conclusions().iter().map(|line| format!("{name}: {}", text(line))));
        }
        let folders = paths.map(|path| path.display().to_string());
        self.page = Some(render_both([before, after], folders, &worse));
        self.worse.extend(worse);
        Ok(())
    }
}
