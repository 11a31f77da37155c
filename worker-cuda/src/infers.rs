//! The execution lane. One Infer's input is copied in while the one before it runs.

use std::collections::HashMap;

use bytes::Bytes;
use clockwork_proto::Timing;
use worker_core::Done;

use crate::{
    card::Card,
    driver::{Address, Context, Event, Graph, Pinned, Result, Stream},
    kernels::{Kernels, MAX_PAGES},
    lane::{Outcome, Timeline, Work},
    network::{INPUT_BYTES, Network, OUTPUT_BYTES},
    plan::Workspace,
    weights,
};

/// One running and one ready.
pub const DEPTH: usize = 2;
/// Other sizes are padded up to one of these.
pub const BATCH_SIZES: [u32; 5] = [1, 2, 4, 8, 16];

pub struct Run {
    pub network: Network,
    pub pages: Vec<u32>,
    /// One of [`BATCH_SIZES`].
    pub padded_batch: u32,
    /// The inputs, without padding. With none they are made up, and there is no output.
    pub input: Bytes,
}

pub struct Slot {
    host_input: Pinned,
    device_input: Address,
    host_output: Pinned,
    input_begin: Event,
    input_end: Event,
    exec_begin: Event,
    exec_end: Event,
    done: Event,
    clock_before_mhz: u32,
}

pub struct Infers {
    kernels: Kernels,
    input_stream: Stream,
    stream: Stream,
    workspace: Workspace,
    graphs: HashMap<(Network, u32), Graph>,
    /// Not zeros, which take less power to multiply.
    made_up_input: Pinned,
}

impl Infers {
    pub fn new(context: Context, kernels: Kernels, max_batch: u32) -> Result<(Self, Vec<Slot>)> {
        let (stream, workspace) = (context.stream()?, Workspace::allocate(context, max_batch)?);
        let mut graphs = HashMap::new();
        for network in Network::ALL {
            for batch in BATCH_SIZES.into_iter().filter(|&batch| batch <= max_batch) {
                let graph = stream.capture(|| workspace.enqueue(&kernels, &stream, network, batch));
                graphs.insert((network, batch), graph?);
            }
        }

        let input = weights::uniform("input", -2.0..2.0, (INPUT_BYTES * max_batch) as usize / 4);
        let input: &[u8] = bytemuck::cast_slice(&input);
        let slot = |_| {
            Ok(Slot {
                host_input: context.pin(input)?,
                device_input: context.allocate(input.len() as u64)?,
                host_output: context.pin(&vec![0; (OUTPUT_BYTES * max_batch) as usize])?,
                input_begin: context.event()?,
                input_end: context.event()?,
                exec_begin: context.event()?,
                exec_end: context.event()?,
                done: context.waking_event()?,
                clock_before_mhz: 0,
            })
        };
        let slots = (0..DEPTH).map(slot).collect::<Result<_>>()?;
        let (input_stream, made_up_input) = (context.stream()?, context.pin(input)?);
        Ok((Self { kernels, input_stream, stream, workspace, graphs, made_up_input }, slots))
    }
}

impl Work for Infers {
    type Job = Run;
    type Slot = Slot;

    fn submit(&mut self, card: &Card, job: &Run, slot: &mut Slot) -> Result<()> {
        let Self { kernels, input_stream, stream, workspace, .. } = self;
        let batch = job.padded_batch;
        let graph = self.graphs.get_mut(&(job.network, batch)).expect("only these are offered");
        let mut pages = [0; MAX_PAGES];
        for (address, &page) in pages.iter_mut().zip(&job.pages) {
            *address = card.page_address(page);
        }
        // Padding is whatever the buffer held: no item of a batch affects another.
        slot.host_input.write(&job.input);
        let input = if job.input.is_empty() { &self.made_up_input } else { &slot.host_input };
        slot.clock_before_mhz = card.health.clock_mhz();

        input_stream.record(&slot.input_begin)?;
        kernels.copy(input_stream, input.address(), slot.device_input, batch * INPUT_BYTES)?;
        input_stream.record(&slot.input_end)?;

        stream.follow(&slot.input_end)?;
        stream.record(&slot.exec_begin)?;
        kernels.begin_infer(stream, &workspace.bind(slot.device_input, pages, batch))?;
        stream.replay(graph)?;
        stream.record(&slot.exec_end)?;
        kernels.copy(stream, workspace.logits, slot.host_output.address(), batch * OUTPUT_BYTES)?;
        stream.record(&slot.done)
    }

    fn finish(card: &Card, job: &Run, slot: &Slot, timeline: &mut Timeline) -> Outcome {
        let (copy_input, exec, copy_output) = card.attempt(|| {
            let ending = timeline.wait(&slot.done)?;
            Ok((
                ending.timing(&slot.input_begin, &slot.input_end)?,
                ending.timing(&slot.exec_begin, &slot.exec_end)?,
                ending.timing(&slot.exec_end, &slot.done)?,
            ))
        })?;
        let exec = timeline.after_previous(exec);
        let copy_output =
            Timing { begin: exec.end, end: copy_output.end.max(exec.end), ..copy_output };

        let mut output = vec![0; job.input.len() / INPUT_BYTES as usize * OUTPUT_BYTES as usize];
        slot.host_output.read(&mut output);
        let clock_mhz = (slot.clock_before_mhz, card.health.clock_mhz());
        Ok(Done::Inferred { copy_input, exec, copy_output, clock_mhz, output: output.into() })
    }
}
