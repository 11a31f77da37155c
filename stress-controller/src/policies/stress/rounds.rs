//! What to send an inference server next.
//!
//! It goes in rounds: load, serve for a while with no load under way, then unload one at a time.
//! So every model serves before it goes, Infers are timed both beside a load and alone with the
//! same number of models sharing them, and each change in memory has one cause.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use super::{Options, Stress, plan::USUAL_MAX_RESIDENT, rotation::Backoff};
use crate::{
    engine::Context,
    types::{Action, ActionKind, Completion, GpuId, ModelId, Refused, Residency, Time},
};

/// How long a round goes on after its last load.
const DWELL: Duration = Duration::from_millis(200);

type Cx<'a, 'b> = &'a mut Context<'b, Stress>;

#[derive(Debug)]
pub(super) struct Rounds {
    gpu: GpuId,
    /// Oldest first, each with the Infers that it has been sent.
    resident: VecDeque<(ModelId, u32)>,
    absent: VecDeque<ModelId>,
    /// Their last load failed, so others must make up the churn.
    failing: BTreeSet<ModelId>,
    /// They are among the failing, and are never filed again.
    given_up: BTreeSet<ModelId>,
    /// For each model, the number of its last load. Age goes by that and not by which load ended
    /// first, so that the same sets of models come round again and their memory can be compared.
    load_numbers: Vec<u64>,
    loads: u64,
    /// How many cannot be unloaded. They count as the newest, so their turn never comes.
    fixed: usize,
    churns: bool,
    wanted: usize,
    max_loads: usize,
    is_evicting: bool,
    dwell_until: Time,
    next_infer: usize,
    load_backoff: Backoff,
    infer_backoff: Backoff,
}

impl Rounds {
    pub fn new(cx: Cx, gpu: GpuId, options: &Options) -> Result<Self, Refused> {
        let (churns, models) = (options.churns && cx.gpu(gpu).can_load(), cx.models().len() as u32);
        let mut wanted =
            options.max_resident.unwrap_or(if churns { USUAL_MAX_RESIDENT } else { models });
        if churns && options.max_resident >= Some(models) {
            cx.note(format!("max-resident is lowered from {wanted} to {}, one fewer than the models, so that one is left to load", models - 1));
        }
        let mut max_loads = options.max_loads;
        if let Some(most) = cx.gpu(gpu).most_models().filter(|&most| most < models) {
            cx.note(format!("a server has room for {most} of the {models} models, so it is given no more at a time"));
            max_loads = max_loads.min(most);
            wanted = wanted.min(if churns { most - max_loads } else { most });
        }
        let number = |model| if churns && !cx.gpu(gpu).can_move(model) { u64::MAX } else { 0 };
        let load_numbers: Vec<_> = cx.models().map(number).collect();
        let mut rounds = Self {
            gpu,
            resident: VecDeque::new(),
            absent: VecDeque::new(),
            failing: BTreeSet::new(),
            given_up: BTreeSet::new(),
            fixed: load_numbers.iter().filter(|&&number| number > 0).count(),
            load_numbers,
            loads: 0,
            churns,
            wanted: wanted as usize,
            max_loads: max_loads as usize,
            is_evicting: false,
            dwell_until: Time::ZERO,
            next_infer: 0,
            load_backoff: Backoff::default(),
            infer_backoff: Backoff::default(),
        };
        cx.models().for_each(|model| rounds.file(cx, model));
        rounds.dwell(cx, options)?;
        Ok(rounds)
    }

    fn dwell(&mut self, cx: Cx, options: &Options) -> Result<(), Refused> {
        if self.churns && options.infers {
            self.dwell_until = cx.now() + DWELL;
            cx.set_timer(self.dwell_until, self.gpu.index() as u64)?;
        }
        Ok(())
    }

    fn file(&mut self, cx: Cx, model: ModelId) {
        match cx.gpu(self.gpu).residency(model) {
            _ if self.given_up.contains(&model) => {}
            Residency::Resident => {
                self.failing.remove(&model);
                let number = |model: ModelId| self.load_numbers[model.index()];
                let place =
                    self.resident.partition_point(|&(other, _)| number(other) <= number(model));
                self.resident.insert(place, (model, 0));
            }
            Residency::Absent => self.absent.push_back(model),
            _ => {}
        }
    }

    pub fn refile(&mut self, cx: Cx, model: ModelId) {
        self.resident.retain(|&(resident, _)| resident != model);
        self.absent.retain(|&absent| absent != model);
        self.file(cx, model);
    }

    pub fn give_up(&mut self, cx: Cx, model: ModelId) {
        self.failing.insert(model);
        self.given_up.insert(model);
        self.refile(cx, model);
    }

    pub fn completed(
        &mut self,
        cx: Cx,
        done: &Completion,
        options: &Options,
    ) -> Result<(), Refused> {
        match done.kind() {
            ActionKind::Infer => return self.infer_backoff.after(cx, done),
            ActionKind::LoadWeights if done.is_ok() => self.dwell(cx, options)?,
            ActionKind::LoadWeights => drop(self.failing.insert(done.model())),
            _ => {
                // One that would not go waits behind the others.
                self.loads += 1;
                (self.is_evicting, self.load_numbers[done.model().index()]) = (false, self.loads);
            }
        }
        self.file(cx, done.model());
        self.load_backoff.after(cx, done)
    }

    pub fn pump(&mut self, cx: Cx, options: &Options) -> Result<(), Refused> {
        if !cx.gpu(self.gpu).is_ready() {
            return Ok(());
        }
        if self.churns
            && cx.gpu(self.gpu).models_overlap()
            && (self.wanted, self.max_loads) != (0, 1)
        {
            cx.note("some models share parts, as an ensemble and its steps do, so they are loaded one at a time for each to be unloaded whole");
            (self.wanted, self.max_loads) = (0, 1);
        }
        let working = cx.models().len() - self.failing.len();
        let limit = match self.churns {
            true => self.wanted.min(working.saturating_sub(1)).max(self.fixed),
            false => self.wanted,
        };
        let may_move = cx.gpu(self.gpu).can_load() && !self.is_evicting;
        if may_move && cx.now() >= self.load_backoff.until {
            self.move_models(cx, options, limit)?;
        }
        while options.infers
            && cx.now() >= self.infer_backoff.until
            && cx.gpu(self.gpu).infers_outstanding() < options.max_infers
            && let Some(index) = self.next_to_run(cx, options, limit)
        {
            let (model, sent) = &mut self.resident[index];
            *sent = sent.saturating_add(1);
            cx.submit(self.gpu, Action::infer(*model).batch(options.batch))?;
        }
        Ok(())
    }

    fn move_models(&mut self, cx: Cx, options: &Options, limit: usize) -> Result<(), Refused> {
        let gpu = cx.gpu(self.gpu);
        let (loading, held) = (gpu.loads_outstanding() as usize, self.resident.len());
        let max_loads = self.max_loads;
        let room = if held < limit || !self.churns {
            limit.saturating_sub(held).min(max_loads).saturating_sub(loading)
        } else if loading > 0 {
            0
        } else if held == limit {
            max_loads
        } else {
            let have_served = self
                .resident
                .iter()
                .all(|&(model, sent)| sent >= turn(options) || !gpu.can_infer(model));
            let (oldest, _) = self.resident[0];
            if have_served && cx.now() >= self.dwell_until && gpu.infers_outstanding_of(oldest) == 0
            {
                self.resident.pop_front();
                self.is_evicting = true;
                cx.submit(self.gpu, Action::evict(oldest))?;
            }
            0
        };
        for model in self.absent.drain(..room.min(self.absent.len())) {
            self.loads += 1;
            self.load_numbers[model.index()] = self.loads;
            cx.submit(self.gpu, Action::load(model))?;
        }
        Ok(())
    }

    /// Each model in turn, but for those that are about to go and have served.
    fn next_to_run(&mut self, cx: Cx, options: &Options, limit: usize) -> Option<usize> {
        let (count, now) = (self.resident.len(), cx.now());
        let is_dwelling_alone = limit == self.fixed && now < self.dwell_until;
        let leaving =
            if self.churns && !is_dwelling_alone { count.saturating_sub(limit) } else { 0 };
        self.next_infer = (1..=count)
            .map(|step| (self.next_infer + step) % count)
            .filter(|&index| cx.gpu(self.gpu).can_infer(self.resident[index].0))
            .find(|&index| index >= leaving || self.resident[index].1 < turn(options))?;
        Some(self.next_infer)
    }
}

/// The Infers that a model is sent at the least.
fn turn(options: &Options) -> u32 {
    if options.infers { options.max_infers.max(2) } else { 0 }
}
