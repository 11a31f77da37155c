//! Has every SM work the same problems, and puts their answers to the vote.

use std::{
    collections::BTreeSet,
    ffi::{CStr, CString},
};

use bytemuck::NoUninit;
use gpu_health::{Test, facts::CommonAnswer};
use twox_hash::XxHash3_64;

use super::{
    Action, Check, SCRATCH_BYTES, Stop,
    problems::{Kind, LINE_BYTES, Problems},
    set_up,
    sms::{Wrong, planned_clocks, work_up_to},
    stopwatch::Stopwatch,
    vote::{Answer, BlockReport, Vote},
};
use crate::{
    card::Card,
    driver::{Address, Arguments, Exchange, Function, Module},
    kernels::THREADS,
};

const PROBLEMS: usize = Kind::ALL.len();
/// Every card works this seed at registration, so that like cards can be compared.
const COMMON_SEED: u32 = 0;
/// At the start of the scratch memory, for the operands and then the counters. The answers follow.
const OPERAND_BYTES: u64 = 1 << 20;
const COUNTER_BYTES: u64 = 3 << 20;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct RoundsArgs {
    lines: Address,
    answers: Address,
    reports: Address,
    counters: Address,
    rounds: u32,
    planted_block: u32,
}

impl Arguments for RoundsArgs {
    const KERNELS: &[&CStr] = &[
        c"burn_bf16",
        c"burn_fp16",
        c"burn_fp8",
        c"burn_tf32",
        c"burn_fp32",
        c"burn_fp64",
        c"burn_fp64_tensor",
        c"burn_int8",
        c"burn_functions",
    ];
}

pub struct Arithmetic {
    test: Test,
    problems: &'static dyn Problems,
    function: Function<RoundsArgs>,
    /// As many as the card holds at once, so that every SM has its share.
    blocks: u32,
    rounds: u32,
    scratch: Address,
    operands: Exchange,
    reports: Exchange,
    /// One block's, for each problem.
    answers: Vec<Exchange>,
    stopwatch: Stopwatch,
    /// A seed and its operands, made while the card was at work.
    prepared: Option<(u32, Vec<u8>)>,
    sms: BTreeSet<u32>,
    common_answer: Option<CommonAnswer>,
    /// A wrong result from before the first action, which fails that one.
    unreported: Option<Stop>,
}

struct Launch {
    device_ns: u64,
    reports: Vec<BlockReport>,
    wrong: Option<Wrong>,
}

impl Arithmetic {
    pub(super) fn new(
        card: &Card,
        (test, problems): (Test, &'static dyn Problems),
        module: Module,
        scratch: Address,
    ) -> Result<Self, Stop> {
        let buffer = |bytes: usize| card.context.exchange(&vec![0; bytes]);
        let mut this = set_up(card, || {
            let name = CString::new(format!("burn_{test}").replace('-', "_")).unwrap_or_default();
            let function = module.function(&name)?;
            let room = (SCRATCH_BYTES - OPERAND_BYTES - COUNTER_BYTES)
                / (PROBLEMS * problems.answer_bytes()) as u64;
            let sm_count = card.attributes.sm_count;
            let blocks = (sm_count
                * function.blocks_per_sm(THREADS)?.min(room as u32 / sm_count).max(1))
            .min(room as u32);
            Ok(Self {
                test,
                problems,
                function,
                blocks,
                rounds: 1,
                scratch,
                operands: buffer(PROBLEMS * problems.lines() * LINE_BYTES)?,
                reports: buffer(PROBLEMS * blocks as usize * size_of::<BlockReport>())?,
                answers: (0..PROBLEMS)
                    .map(|_| buffer(problems.answer_bytes()))
                    .collect::<Result<_, _>>()?,
                stopwatch: Stopwatch::new(card.context)?,
                prepared: None,
                sms: BTreeSet::new(),
                common_answer: None,
                unreported: None,
            })
        })?;
        let operations =
            planned_clocks(&card.attributes) * problems.peak_operations_per_clock(&card.attributes);
        work_up_to(operations / this.work(), |rounds| {
            this.rounds = rounds;
            let Launch { device_ns, reports, wrong } =
                this.launch(card, [COMMON_SEED; 2], false)?;
            match wrong {
                Some(wrong) if this.unreported.is_none() => {
                    this.unreported = Some(this.try_again(card, COMMON_SEED, wrong)?)
                }
                None if problems.is_voted_on() => this.note_common_answer(module, &reports),
                _ => {}
            }
            Ok(device_ns)
        })?;
        Ok(this)
    }

    /// Another version may have other problems or another kernel, so both are part of the question.
    fn note_common_answer(&mut self, module: Module, reports: &[BlockReport]) {
        let digests =
            Vec::from_iter(reports.iter().step_by(self.blocks as usize).map(|it| it.digest));
        let question = || {
            let kernel = XxHash3_64::oneshot(module.ptx().as_bytes());
            XxHash3_64::oneshot_with_seed(kernel, &self.problems.operands(COMMON_SEED)) as u32
        };
        let answer = XxHash3_64::oneshot(bytemuck::cast_slice(&digests)) as u32;
        self.common_answer.get_or_insert_with(|| CommonAnswer {
            test: self.test,
            question: question(),
            answer,
        });
    }

    fn try_again(&mut self, card: &Card, seed: u32, wrong: Wrong) -> Result<Stop, Stop> {
        let again = self.launch(card, [seed; 2], false)?.wrong;
        Ok(wrong.stop(self.test, card, seed, again))
    }

    fn launch(
        &mut self,
        card: &Card,
        [seed, next]: [u32; 2],
        plants_wrong_bit: bool,
    ) -> Result<Launch, Stop> {
        let (problems, stream, blocks) = (self.problems, &card.stream, self.blocks as usize);
        let prepared = self.prepared.take().filter(|prepared| prepared.0 == seed);
        let operands = prepared.map_or_else(|| problems.operands(seed), |prepared| prepared.1);
        let (lines, counters) = (self.scratch, self.scratch + OPERAND_BYTES);
        let (answers, answer_bytes) = (counters + COUNTER_BYTES, problems.answer_bytes());
        let answer_of = |problem: usize, block: usize| {
            answers + ((problem * blocks + block) * answer_bytes) as u64
        };
        let planted_block = if plants_wrong_bit { self.blocks / 2 } else { u32::MAX };
        let (function, rounds, report_bytes) =
            (self.function, self.rounds, PROBLEMS * blocks * size_of::<BlockReport>());
        card.attempt(|| {
            self.operands.write(&operands)?;
            stream.send(&mut self.operands, operands.len(), lines)?;
            // Or the last action's reports would pass for those of blocks that never ran.
            self.reports.write(&vec![0; report_bytes])?;
            self.reports.lend(stream, report_bytes, |reports| {
                let args = RoundsArgs { lines, answers, reports, counters, rounds, planted_block };
                let launch = || stream.launch(function, [blocks as u32, 1, 1], THREADS, &args);
                self.stopwatch.around(stream, launch)
            })?;
            let mut buffers = self.answers.iter_mut().enumerate();
            buffers.try_for_each(|(problem, to)| {
                stream.download(answer_of(problem, 0), answer_bytes, to)
            })
        })?;

        // The host does its part while the card works, so that the card is never left to cool.
        let each = Kind::ALL.into_iter().zip(operands.chunks(operands.len() / PROBLEMS));
        let expected =
            Vec::from_iter(each.map(|(kind, operands)| problems.expected(kind, operands)));
        self.prepared = Some((next, problems.operands(next)));

        let (device_ns, reports) = card.attempt(|| {
            let reports = self.reports.read()?.chunks(size_of::<BlockReport>());
            let reports = Vec::from_iter(reports.map(bytemuck::pod_read_unaligned));
            Ok((self.stopwatch.elapsed_ns()?, reports))
        })?;
        let mut wrong = None;
        for (problem, buffer) in self.answers.iter_mut().enumerate() {
            let (reports, rounds) =
                (&reports[problem * blocks..][..blocks], if problem == 0 { rounds } else { 1 });
            let mut held = 0;
            let read = |block| {
                if std::mem::replace(&mut held, block) != block {
                    stream.download(answer_of(problem, block), answer_bytes, buffer)?;
                }
                Ok(Answer::new(buffer.read()?, problems.result_bytes()))
            };
            let vote = Vote { problems, expected: &expected[problem], reports, rounds };
            wrong = wrong.or(card.attempt(|| vote.judge(read))?);
        }
        Ok(Launch { device_ns, reports, wrong })
    }
}

impl Check for Arithmetic {
    fn work(&self) -> u64 {
        u64::from(self.blocks) * u64::from(self.rounds) * self.problems.operations_per_round()
    }

    fn common_answer(&self) -> Option<CommonAnswer> {
        self.common_answer
    }

    fn sms_tested(&self) -> Option<usize> {
        Some(self.sms.len())
    }

    fn run(&mut self, card: &Card, action: &Action<'_>) -> Result<u64, Stop> {
        self.unreported.take().map_or(Ok(()), Err)?;
        let launch = self.launch(card, action.seeds, action.plants_wrong_bit)?;
        if let Some(wrong) = launch.wrong {
            return Err(self.try_again(card, action.seeds[0], wrong)?);
        }
        self.sms.extend(launch.reports.iter().map(|report| report.sm));
        Ok(launch.device_ns)
    }
}
