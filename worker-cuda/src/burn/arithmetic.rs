//! Holds every SM's matrix products to the CPU's.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::{CStr, CString},
};

use bytemuck::{NoUninit, Pod, Zeroable};
use gpu_health::{Facts, facts::TensorPath};

use super::{
    Action, Check, Stop,
    problem::{Format, PROBLEMS, Problem},
    set_up,
    stopwatch::Stopwatch,
};
use crate::{
    card::Card,
    driver::{self, Address, Arguments, Attributes, Exchange, Function, Module},
    kernels::THREADS,
};

/// The formats and compute capabilities whose kernel has given right answers on a real card.
const PROVEN: &[(Format, (u32, u32))] = &[];
/// An action's length at the card's peak rate.
const PLANNED_MICROSECONDS: u64 = 30_000;
/// An action is made no longer once it takes this long, as on a card far below its peak.
const LONG_ENOUGH_NS: u64 = 60_000_000;
const SMS_NAMED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Ptx {
    Scalar,
    Mma,
    MmaFp8,
    Wgmma,
}

impl Ptx {
    fn text(self) -> &'static str {
        match self {
            Self::Scalar => include_str!("../../kernels/scalar.ptx"),
            Self::Mma => include_str!("../../kernels/mma.ptx"),
            Self::MmaFp8 => include_str!("../../kernels/mma_fp8.ptx"),
            Self::Wgmma => include_str!("../../kernels/wgmma.ptx"),
        }
    }
}

/// The PTX that has been compiled, or that the driver would not take.
#[derive(Default)]
pub struct Modules(HashMap<Ptx, driver::Result<Module>>);

impl Modules {
    fn choose(&mut self, card: &Card, format: Format) -> Result<Module, Stop> {
        let capability = card.attributes.compute_capability;
        let (portable, (major, minor)) = match format {
            Format::Fp32 | Format::Fp64 => (Ptx::Scalar, (5, 0)),
            Format::Fp8 => (Ptx::MmaFp8, (8, 9)),
            Format::Bf16 | Format::Tf32 | Format::Int8 => (Ptx::Mma, (8, 0)),
        };
        if capability < (major, minor) {
            return Err(Stop::Skipped(format!("it needs compute capability {major}.{minor}")));
        }
        let mut compile = |ptx: Ptx| {
            let compile = || card.context.compile(ptx.text());
            card.attempt(|| Ok(self.0.entry(ptx).or_insert_with(compile).clone()))
        };
        if format.uses_tensor_cores() {
            if capability == (9, 0)
                && let Ok(module) = compile(Ptx::Wgmma)?
            {
                card.state(Facts { tensor_path: Some(TensorPath::Wgmma), ..Default::default() });
                return Ok(module);
            }
            card.state(Facts { tensor_path: Some(TensorPath::Mma), ..Default::default() });
        }
        let module = compile(portable)?;
        // A card that has failed makes every call fail, and that is no reason to skip.
        card.attempt(|| card.context.memory())?;
        module.map_err(|error| Stop::Skipped(format!("the driver cannot compile it: {error}")))
    }
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct ArithmeticArgs {
    lines: Address,
    digests: Address,
    reports: Address,
    rounds: u32,
    planted_block: u32,
}

impl Arguments for ArithmeticArgs {
    const KERNELS: &[&CStr] =
        &[c"burn_bf16", c"burn_fp8", c"burn_tf32", c"burn_fp32", c"burn_fp64", c"burn_int8"];
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct BlockReport {
    sm: u32,
    checked: u32,
    wrong: u32,
    wrong_digest: u32,
}

pub struct Arithmetic {
    format: Format,
    function: Function<ArithmeticArgs>,
    /// As many as the card holds at once, so that every SM has its share.
    blocks: u32,
    rounds: u32,
    /// Each problem's operands and digests.
    problems: Vec<[Address; 2]>,
    reports: Exchange,
    stopwatch: Stopwatch,
    /// A wrong result from before the first action, which fails that one.
    unreported: Option<Stop>,
}

impl Arithmetic {
    pub(super) fn new(card: &Card, format: Format, modules: &mut Modules) -> Result<Self, Stop> {
        let (module, context) = (modules.choose(card, format)?, card.context);
        let to_device = |bytes: &[u8]| {
            let address = context.allocate(bytes.len() as u64)?;
            card.stream.upload(&context.pin(bytes)?, 0..bytes.len(), address).map(|()| address)
        };
        let problem = |seed| {
            let problem = Problem::new(format, seed);
            Ok([
                to_device(&problem.operands())?,
                to_device(bytemuck::cast_slice(&problem.digests()))?,
            ])
        };
        let mut test = set_up(card, || {
            let name = CString::new(format!("burn_{}", format.test())).unwrap_or_default();
            let function = module.function(&name)?;
            let blocks = card.attributes.sm_count * function.blocks_per_sm(THREADS)?.max(1);
            Ok(Self {
                format,
                function,
                blocks,
                rounds: 0,
                problems: (0..PROBLEMS).map(problem).collect::<driver::Result<_>>()?,
                reports: context.exchange(&vec![0; blocks as usize * size_of::<BlockReport>()])?,
                stopwatch: Stopwatch::new(context)?,
                unreported: None,
            })
        })?;
        test.choose_rounds(card)?;
        Ok(test)
    }

    /// Works up to the planned length, which is the same for like cards so that their times compare.
    fn choose_rounds(&mut self, card: &Card) -> Result<(), Stop> {
        let Attributes { sm_count, clock_mhz, .. } = card.attributes;
        let clocks = u64::from(sm_count) * u64::from(clock_mhz) * PLANNED_MICROSECONDS;
        let operations = clocks * peak_operations_per_clock(self.format, &card.attributes);
        let each_round = u64::from(self.blocks) * self.format.operations_per_round();
        let planned = (operations / each_round).clamp(1, 1 << 20) as u32;
        for halvings in (0..=planned.ilog2()).rev() {
            self.rounds = planned >> halvings;
            let (device_ns, verdict) = self.launch(card, 0, false)?;
            self.unreported = self.unreported.take().or(verdict.err());
            if device_ns > LONG_ENOUGH_NS {
                break;
            }
        }
        Ok(())
    }

    /// Gives the device time, and whether the results were right.
    fn launch(
        &mut self,
        card: &Card,
        number: u64,
        plants_wrong_bit: bool,
    ) -> Result<(u64, Result<(), Stop>), Stop> {
        let [lines, digests] = self.problems[(number % PROBLEMS) as usize];
        let planted_block = if plants_wrong_bit { self.blocks / 2 } else { u32::MAX };
        let (stream, rounds) = (&card.stream, self.rounds);
        let mut reports = vec![BlockReport::zeroed(); self.blocks as usize];
        let device_ns = card.attempt(|| {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut reports);
            // Or the last action's reports would pass for those of blocks that never ran.
            self.reports.write(bytes)?;
            self.reports.lend(stream, bytes.len(), |reports| {
                let args = ArithmeticArgs { lines, digests, reports, rounds, planted_block };
                let launch = || stream.launch(self.function, [self.blocks, 1, 1], THREADS, &args);
                self.stopwatch.around(stream, launch)
            })?;
            bytes.copy_from_slice(self.reports.read()?);
            self.stopwatch.elapsed_ns()
        })?;
        let is_proven = PROVEN.contains(&(self.format, card.attributes.compute_capability));
        Ok((device_ns, judge(&reports, rounds * THREADS, is_proven)))
    }
}

impl Check for Arithmetic {
    fn work(&self) -> u64 {
        u64::from(self.blocks) * u64::from(self.rounds) * self.format.operations_per_round()
    }

    fn run(&mut self, card: &Card, action: &Action<'_>) -> Result<u64, Stop> {
        self.unreported.take().map_or(Ok(()), Err)?;
        let (device_ns, verdict) = self.launch(card, action.number, action.plants_wrong_bit)?;
        verdict.map(|()| device_ns)
    }
}

/// For one SM, roughly. It only sets an action's length.
fn peak_operations_per_clock(format: Format, attributes: &Attributes) -> u64 {
    let (bf16, fp32) = match attributes.compute_capability {
        (9, 0) => (4096, 256),
        (8, 0) => (2048, 128),
        (10 | 11, _) => (2048, 256),
        (..8, _) => (0, 128),
        _ => (1024, 256),
    };
    match format {
        Format::Bf16 => bf16,
        Format::Fp8 | Format::Int8 => 2 * bf16,
        Format::Tf32 => bf16 / 2,
        Format::Fp32 => fp32,
        Format::Fp64 => fp32 / u64::from(attributes.fp32_to_fp64_ratio.max(1)),
    }
}

/// Each block should have made `checks` checks.
fn judge(reports: &[BlockReport], checks: u32, is_proven: bool) -> Result<(), Stop> {
    let is_bad = |report: &&BlockReport| report.wrong > 0 || report.checked != checks;
    let Some(first) = reports.iter().find(is_bad) else { return Ok(()) };
    let outcome = |report: &BlockReport| (report.checked, report.wrong, report.wrong_digest);
    if reports.iter().all(|report| outcome(report) == outcome(first)) {
        let what = "every SM gave the same wrong answer";
        return Err(if is_proven {
            Stop::Wrong(what.into())
        } else {
            Stop::Doubtful(format!(
                "{what}. This kernel has never run on this family of cards, so it may be our fault"
            ))
        });
    }

    let reported = reports.iter().filter(is_bad).filter(|report| report.checked > 0);
    let sms: BTreeSet<_> = reported.map(|report| report.sm).collect();
    if sms.is_empty() {
        let silent = reports.iter().filter(is_bad).count();
        return Err(Stop::Wrong(format!("{silent} of {} blocks gave no answer", reports.len())));
    }
    let mut names: Vec<_> = sms.iter().take(SMS_NAMED).map(|sm| format!("SM {sm}")).collect();
    names.extend((sms.len() > SMS_NAMED).then(|| format!("and {} more", sms.len() - SMS_NAMED)));
    let wrong: u64 = reports.iter().map(|report| u64::from(report.wrong)).sum();
    let all = u64::from(checks) * reports.len() as u64;
    Err(Stop::Wrong(format!("wrong answers on {}, in {wrong} of {all} checks", names.join(", "))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(blocks: [(u32, u32, u32); 2], is_proven: bool) -> String {
        let report =
            |((checked, wrong, wrong_digest), sm)| BlockReport { sm, checked, wrong, wrong_digest };
        let reports: Vec<_> = blocks.into_iter().zip(0..).map(report).collect();
        format!("{:?}", judge(&reports, 10, is_proven))
    }

    #[test]
    fn only_the_same_error_everywhere_from_an_untried_kernel_is_doubted() {
        assert_eq!(verdict([(10, 0, 0); 2], false), "Ok(())");
        assert!(verdict([(10, 10, 7); 2], false).starts_with("Err(Doubtful"));
        assert!(verdict([(10, 10, 7); 2], true).starts_with("Err(Wrong"));
        assert!(
            verdict([(10, 10, 7), (10, 10, 8)], false)
                .contains("Wrong(\"wrong answers on SM 0, SM 1,")
        );
    }

    #[test]
    fn a_block_that_did_less_than_it_was_asked_is_no_pass() {
        assert!(verdict([(10, 0, 0), (9, 0, 0)], false).contains("on SM 1,"));
        assert!(verdict([(10, 0, 0), (0, 0, 0)], false).contains("1 of 2 blocks gave no answer"));
        assert!(verdict([(0, 0, 0); 2], false).starts_with("Err("));
    }
}
