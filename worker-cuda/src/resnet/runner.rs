//! Runs a network. One Infer's input is copied in while the one before it runs.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::{
    network::{INPUT_BYTES, Network, OUTPUT_BYTES},
    plan::Workspace,
    weights,
};
use crate::{
    card::Card,
    driver::{self, Address, Context, Event, Exchange, Graph, Stream},
    kernels::{Kernels, MAX_PAGES},
    lane::{Submitted, Timeline},
    messages::{Fault, INFER_DEPTH, Inferred, Interval, Run},
};

/// Other sizes are padded up to one of these.
pub const BATCH_SIZES: [u32; 5] = [1, 2, 4, 8, 16];

struct Slot {
    host_input: Exchange,
    device_input: Address,
    host_output: Exchange,
    input_begin: Event,
    input_end: Event,
    exec_begin: Event,
    exec_end: Event,
    done: Event,
}

pub struct Runner {
    kernels: Kernels,
    input_stream: Stream,
    workspace: Workspace,
    graphs: Mutex<HashMap<(Network, u32), Graph>>,
    /// Not zeros, which take less power to multiply. It stays on the device, since a copy would take
    /// SMs from the Infer in front.
    made_up_input: Address,
    slots: Vec<Mutex<Slot>>,
}

impl Runner {
    pub fn new(
        context: Context,
        kernels: Kernels,
        stream: Stream,
        max_batch: u32,
    ) -> driver::Result<Self> {
        let workspace = Workspace::allocate(context, max_batch)?;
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
            Ok(Mutex::new(Slot {
                host_input: context.exchange(input)?,
                device_input: context.allocate(input.len() as u64)?,
                host_output: context.exchange(&vec![0; (OUTPUT_BYTES * max_batch) as usize])?,
                input_begin: context.event()?,
                input_end: context.event()?,
                exec_begin: context.event()?,
                exec_end: context.event()?,
                done: context.waking_event()?,
            }))
        };
        let slots = (0..INFER_DEPTH).map(slot).collect::<driver::Result<_>>()?;
        let made_up_input = context.allocate(input.len() as u64)?;
        let uploaded = context.waking_event()?;
        stream.upload(&context.pin(input)?, 0..input.len(), made_up_input)?;
        stream.record(&uploaded)?;
        uploaded.wait()?;
        let (input_stream, graphs) = (context.stream()?, graphs.into());
        Ok(Self { kernels, input_stream, workspace, graphs, made_up_input, slots })
    }

    pub(super) fn submit(
        &'static self,
        card: &'static Card,
        network: Network,
        run: Run,
        slot: usize,
    ) -> Submitted<Inferred> {
        let slot = &self.slots[slot];
        card.attempt(|| self.enqueue(card, network, &run, &mut slot.lock()))?;
        let items = run.input.len() / INPUT_BYTES as usize;
        Ok(Box::new(move |timeline| finish(card, items, &slot.lock(), timeline)))
    }

    fn enqueue(
        &self,
        card: &Card,
        network: Network,
        run: &Run,
        slot: &mut Slot,
    ) -> driver::Result<()> {
        let Self { kernels, input_stream, workspace, .. } = self;
        let (stream, batch, mut graphs) = (&card.stream, run.padded_batch, self.graphs.lock());
        let graph = graphs.get_mut(&(network, batch)).expect("only these are offered");
        let mut pages = [0; MAX_PAGES];
        for (address, &page) in pages.iter_mut().zip(&run.pages) {
            *address = card.page_address(page);
        }

        let mut input = self.made_up_input;
        if !run.input.is_empty() {
            // Padding is whatever the buffer held: no item of a batch affects another.
            slot.host_input.write(&run.input)?;
            input = slot.device_input;
            slot.host_input.lend(input_stream, (batch * INPUT_BYTES) as usize, |host| {
                input_stream.record(&slot.input_begin)?;
                kernels.copy(input_stream, host, input, batch * INPUT_BYTES)?;
                input_stream.record(&slot.input_end)
            })?;
            stream.follow(&slot.input_end)?;
        }
        stream.record(&slot.exec_begin)?;
        kernels.begin_infer(stream, &workspace.bind(input, pages, batch))?;
        stream.replay(graph)?;
        stream.record(&slot.exec_end)?;
        slot.host_output.lend(stream, (batch * OUTPUT_BYTES) as usize, |host| {
            kernels.copy(stream, workspace.logits, host, batch * OUTPUT_BYTES)?;
            stream.record(&slot.done)
        })
    }
}

/// `items` is how many inputs were sent.
fn finish(
    card: &Card,
    items: usize,
    slot: &Slot,
    timeline: &mut Timeline,
) -> Result<Inferred, Fault> {
    let (copy_input, exec, copy_output) = card.attempt(|| {
        let ending = timeline.wait(&slot.done)?;
        Ok((
            (items > 0).then(|| ending.timing(&slot.input_begin, &slot.input_end)).transpose()?,
            ending.timing(&slot.exec_begin, &slot.exec_end)?,
            ending.timing(&slot.exec_end, &slot.done)?,
        ))
    })?;
    let exec = timeline.after_previous(exec);
    let copy_input = copy_input.unwrap_or(Interval::lasting(exec.begin, 0));
    let copy_output =
        Interval { begin: exec.end, end: copy_output.end.max(exec.end), ..copy_output };

    let output =
        card.attempt(|| slot.host_output.read())?[..items * OUTPUT_BYTES as usize].to_vec();
    Ok(Inferred { copy_input, exec, copy_output, output: output.into() })
}
