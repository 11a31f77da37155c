//! Gathers every check's conclusions into a verdict. Only this file writes `passed`.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use serde::{Deserialize, Serialize};

use super::{
    causes::without_symptoms,
    checker::{Checker, Conclusion, slot},
    judge::Judge,
    records::{GpuRecord, Records, Stage},
    work_done::WORK_DONE,
};
use crate::{
    report::{
        GpuStatus, Summary, Verdict,
        finding::{Check, Coverage, Finding, Severity},
        kind::Kind,
    },
    types::{Count, GpuId, Time, counting},
};

const MAX_REASONS: usize = 3;
const BUSY: &str = "the card is busy with another program, so its speed says nothing of it";
const PASSIVE: &str = "a passive check starts no work";

/// What all the checks of one kind said of one GPU. The greatest counts.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Standing {
    #[default]
    NotApplicable,
    Passed,
    NotTested(Cow<'static, str>),
    Found,
}

#[derive(Default)]
pub(super) struct Examination {
    /// Without those that another explains.
    pub findings: Vec<Finding>,
    found: BTreeSet<Kind>,
    /// By GPU.
    standings: BTreeMap<Kind, Vec<Standing>>,
}

impl Records {
    pub(super) fn begin_examining(&mut self, stage: Stage, now: Time) {
        (self.stage, self.now) = (stage, now);
        self.has_infers = self.gpus.iter().any(|gpu| gpu.lanes.infer.successes > 0);
    }
}

impl Examination {
    pub fn with(findings: Vec<Finding>) -> Self {
        Self { findings, ..Default::default() }
    }

    pub fn standings_of(&self, gpu: usize) -> BTreeMap<Kind, Standing> {
        self.standings.iter().map(|(&kind, by_gpu)| (kind, by_gpu[gpu].clone())).collect()
    }

    pub fn set_standings(&mut self, gpu: usize, standings: &BTreeMap<Kind, Standing>) {
        for (&kind, standing) in standings {
            *slot(self.standings.entry(kind).or_default(), gpu) = standing.clone();
        }
    }

    pub fn add(&mut self, check: &mut dyn Checker, run: &Records, summary: Option<&mut Summary>) {
        self.findings.extend(check.sum_up(run, summary));
        let is_passive = run.settings.is_passive();
        let mut obstacle = check.obstacle(&run.settings, &run.capabilities);
        if is_passive && !check.judges_facts() && (check.needs_work() || obstacle.is_some()) {
            obstacle = Some(PASSIVE);
        }
        let needs_work = check.needs_work() && !is_passive;
        let no_work = if run.is_open_loop {
            "it completed no work in the measured period: raise --rate, or leave it out"
        } else {
            "it completed no work in the measured period"
        };
        let standings = self.standings.entry(check.kind()).or_default();
        for gpu in &run.gpus {
            let lack = obstacle.or((needs_work && !run.has_worked(gpu)).then_some(no_work));
            let standing = match (in_context(check, gpu, run), lack) {
                (Conclusion::NotApplicable, _) => Standing::NotApplicable,
                (Conclusion::Found(findings), _) if !findings.is_empty() => {
                    self.findings.extend(findings);
                    Standing::Found
                }
                (_, Some(why)) => Standing::NotTested(why.into()),
                (Conclusion::NotTested(why), _) => Standing::NotTested(why),
                _ => Standing::Passed,
            };
            let known = slot(standings, gpu.index);
            *known = match (std::mem::take(known), standing) {
                // The first reason stands, but for one that decides the verdict.
                (Standing::NotTested(first), Standing::NotTested(why)) => {
                    Standing::NotTested(if why == BUSY { why } else { first })
                }
                (known, standing) => standing.max(known),
            };
        }
    }
}

/// A check's conclusion, allowing for what it cannot know: burn-in tests, and other programs.
fn in_context(check: &dyn Checker, gpu: &GpuRecord, run: &Records) -> Conclusion {
    let is_timing = |kind| matches!(kind, Kind::SlowGpu | Kind::Drift | Kind::Interference);
    let is_of_speed = |finding: &Finding| {
        is_timing(finding.kind)
            || finding.kind == Kind::BelowSpec
            || finding.says("cause", WORK_DONE)
    };
    let is_untimed = is_timing(check.kind()) && !check.judges_tests() && gpu.has_only_burned();
    match check.conclude(gpu, run) {
        Conclusion::Found(found) if gpu.is_busy && found.iter().all(is_of_speed) => {
            Conclusion::NotTested(BUSY.into())
        }
        Conclusion::NotTested(_) if is_untimed && check.kind() == Kind::SlowGpu => {
            Conclusion::NotApplicable
        }
        Conclusion::NotTested(_) if is_untimed => {
            Conclusion::NotTested("Infers are not timed beside burn-in tests".into())
        }
        // A health check does not set out to fill the cache.
        Conclusion::NotTested(_)
            if check.kind() == Kind::CapacityShrink && run.settings.level.is_some() =>
        {
            Conclusion::NotApplicable
        }
        other => other,
    }
}

impl Judge {
    pub(super) fn examine(
        &mut self,
        stage: Stage,
        now: Time,
        summary: Option<&mut Summary>,
    ) -> Examination {
        self.examine_after(Examination::default(), stage, now, summary)
    }

    fn examine_after(
        &mut self,
        mut all: Examination,
        stage: Stage,
        now: Time,
        mut summary: Option<&mut Summary>,
    ) -> Examination {
        self.records.begin_examining(stage, now);
        self.each(|check, run| all.add(check, run, summary.as_deref_mut()));
        all.found = all.findings.iter().map(|finding| finding.kind).collect();
        all.findings = without_symptoms(all.findings, &self.records);
        sort(&mut all.findings);
        all
    }

    /// Fills in all that is judgement. `gpus` has the id of each of the summary's GPUs.
    pub fn conclude(&mut self, summary: &mut Summary, gpus: &[GpuId], stage: Stage, now: Time) {
        self.conclude_after(Examination::default(), summary, gpus, stage, now);
        for (row, gpu) in summary.gpus.iter_mut().zip(gpus) {
            self.records.gpus[gpu.index()].sensors.fill_in(row);
        }
    }

    /// `settled` is what checks that this judge lacks have concluded.
    pub(super) fn conclude_after(
        &mut self,
        settled: Examination,
        summary: &mut Summary,
        gpus: &[GpuId],
        stage: Stage,
        now: Time,
    ) {
        let Examination { mut findings, found, standings } =
            self.examine_after(settled, stage, now, Some(summary));
        let run = &self.records;
        mark_gpus(summary, &findings);
        for (row, gpu) in summary.gpus.iter_mut().zip(gpus) {
            let gpu = &run.gpus[gpu.index()];
            if !run.has_worked(gpu) && !run.settings.is_passive() {
                row.status = row.status.max(GpuStatus::Untested);
            }
        }
        if let busy @ 1.. = run.gpus.iter().filter(|gpu| gpu.is_busy).count() {
            summary
                .notes
                .push(format!("another program kept {} busy", counting(busy as u64, "GPU")));
        }
        let answers = summary.tokens.as_ref().map_or(0, |tokens| tokens.answers);
        let has_worked =
            summary.load.count + summary.infer.count + answers > 0 || run.settings.is_passive();
        for (kind, mut standings) in standings {
            // Of merged runs, only some may have had a detector of the user's.
            standings.resize(run.gpus.len(), Standing::NotApplicable);
            let standings = gpus.iter().map(|gpu| &standings[gpu.index()]);
            let (coverage, is_lacking) = cover(kind, standings, summary, run);
            // A run that was cut short or did nothing fails for that.
            if is_lacking && stage == Stage::End && run.cut_short.is_none() && has_worked {
                findings.push(not_tested(kind, &coverage, run));
            }
            let is_whole = coverage.of > 0 && coverage.tested == coverage.of;
            summary.checks.insert(kind, if is_whole { Check::Passed } else { Check::NotTested });
            summary.coverage.insert(kind, coverage);
        }
        if stage == Stage::End {
            let is_failure = |finding: &Finding| finding.severity == Severity::Failure;
            // A run in which nothing succeeded never passes, whatever is allowed.
            if !has_worked && !findings.iter().any(is_failure) {
                let message = "no load or Infer succeeded in the measured period".into();
                let finding = run.finding(Kind::NoProgress, None, message);
                findings.push(Finding { severity: Severity::Failure, ..finding });
            }
            let has_failed = findings.iter().any(is_failure);
            summary.verdict = if has_failed { Verdict::Fail } else { Verdict::Pass };
        }
        let found = found.into_iter().chain(findings.iter().map(|finding| finding.kind));
        summary.checks.extend(found.map(|kind| (kind, Check::Found)));
        sort(&mut findings);
        summary.findings = findings;
    }
}

/// Marks the GPUs that a kind left untested. Also says whether it was asked for and fell short,
/// on a GPU that has not failed in any case.
fn cover<'a>(
    kind: Kind,
    standings: impl Iterator<Item = &'a Standing>,
    summary: &mut Summary,
    run: &Records,
) -> (Coverage, bool) {
    let (mut coverage, mut reasons) = (Coverage::default(), Vec::<&str>::new());
    let (is_asked, mut is_lacking) = (run.settings.asks_for(kind), false);
    for (row, standing) in summary.gpus.iter_mut().zip(standings) {
        coverage.of += u64::from(*standing != Standing::NotApplicable);
        coverage.tested += u64::from(matches!(standing, Standing::Passed | Standing::Found));
        let Standing::NotTested(why) = standing else { continue };
        row.not_tested.push(kind);
        if reasons.len() < MAX_REASONS && !reasons.contains(&&**why) {
            reasons.push(why);
        }
        // A health check that could not judge a card's speed must not pass it.
        if is_asked || (why == BUSY && run.settings.level.is_some()) {
            is_lacking |= row.status != GpuStatus::Fail;
            row.status = row.status.max(GpuStatus::Untested);
        }
    }
    if coverage.of == 0 {
        reasons.push("it does not apply to this run");
    }
    coverage.why = (!reasons.is_empty()).then(|| reasons.join("; "));
    let is_lacking = is_lacking || (is_asked && coverage.of == 0);
    (coverage, is_lacking)
}

fn not_tested(kind: Kind, Coverage { tested, of, why }: &Coverage, run: &Records) -> Finding {
    let (tested_of, why) = (counting(*of, "GPU"), why.as_deref().unwrap_or_default());
    let message =
        format!("{kind} was asked for, and tested {} of {tested_of}: {why}", Count(*tested));
    let remedy = match run.settings.level {
        Some(_) => "Mend that and run again.",
        None => "Mend that and run again, or do not ask for that check.",
    };
    run.finding(Kind::Incomplete, None, message)
        .remedy(remedy)
        .text("cause", "not-tested")
        .text("check", kind.to_string())
}

fn sort(findings: &mut [Finding]) {
    findings.sort_by_key(|finding| (Reverse(finding.severity), finding.kind));
}

fn mark_gpus(summary: &mut Summary, findings: &[Finding]) {
    let mut worst = HashMap::new();
    for finding in findings {
        let is_failure = finding.severity == Severity::Failure;
        let status = if is_failure { GpuStatus::Fail } else { GpuStatus::Warning };
        let entry = worst.entry((finding.worker.as_deref(), finding.gpu)).or_insert(status);
        *entry = status.max(*entry);
    }
    for gpu in &mut summary.gpus {
        let found = [Some(gpu.gpu), None]
            .map(|number| worst.get(&(Some(gpu.worker.as_str()), number)).copied());
        gpu.status = found.into_iter().flatten().fold(gpu.status, GpuStatus::max);
    }
}
