//! The process that runs one all-reduce, with a thread for each card.
//!
//! NCCL can hang or crash because of another node. A process of its own can then be killed, and the
//! cards' own processes go on.

use std::{
    convert::Infallible,
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    process, thread,
    time::Duration,
};

use borsh::BorshDeserialize;
use gpu_health::collective::{MESSAGE_BYTES, Measured, Message, Order, Reply};

use crate::{
    burn::{Halt, Place, Rank, Seen},
    driver::{Driver, Nccl},
    messages::Preparation,
};

pub fn serve() -> io::Result<Infallible> {
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let preparation = Preparation::deserialize_reader(&mut socket)?;
    let (nccl, mut ranks, id) = match prepare(&preparation) {
        Ok(prepared) => prepared,
        Err(reply) => return finish(&socket, &reply),
    };
    socket.write_all(&Reply::Ready(id).encode())?;

    let mut order = [0; MESSAGE_BYTES];
    socket.read_exact(&mut order)?;
    let Ok(Order::Run { id, first_rank, ranks: all, measure_ms, .. }) = Order::decode(&order)
    else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    thread::scope(|scope| {
        let (sender, results) = crossbeam_channel::bounded(ranks.len());
        for ((rank, number), (gpu, _)) in ranks.iter_mut().zip(first_rank..).zip(&preparation.cards)
        {
            let (sender, nccl, id) = (sender.clone(), &nccl, &id);
            let mut run = move || {
                rank.context.enter()?;
                let group = nccl.join(id, number, all)?;
                let place = Place { group: &group, rank: number.into(), ranks: all.into() };
                Ok((rank.run(&place, Duration::from_millis(measure_ms))?, group))
            };
            scope.spawn(move || match run() {
                Ok((seen, group)) => {
                    let _ = sender.send((*gpu, Ok(seen)));
                    group.close();
                }
                Err(halt) => drop(sender.send((*gpu, Err(halt)))),
            });
        }
        drop(sender);
        let mut measured = Measured { gb_s: f64::MAX, ..Default::default() };
        for (gpu, result) in results.iter().take(preparation.cards.len()) {
            match result {
                Ok(seen) => add(&mut measured, gpu, seen),
                // The other threads may be waiting for this one.
                Err(halt) => return finish(&socket, &refusal(gpu, halt)).map(drop),
            }
        }
        (&socket).write_all(&Reply::Measured(measured).encode())
    })?;
    process::exit(0)
}

fn finish(mut socket: &UnixStream, reply: &Reply) -> io::Result<Infallible> {
    socket.write_all(&reply.encode())?;
    process::exit(0)
}

fn prepare(preparation: &Preparation) -> Result<(Nccl, Vec<Rank>, Vec<u8>), Reply> {
    let nccl = Nccl::load(Path::new(&preparation.library)).map_err(Reply::Failed)?;
    let driver = Driver::find().ok_or(Reply::Failed("the driver has gone".into()))?;
    let devices = driver.start().map_err(|error| Reply::Failed(error.to_string()))?;
    let open = |(gpu, uuid): &(u32, String)| {
        let device = devices.iter().find(|device| device.uuid().is_ok_and(|own| own == *uuid));
        let device =
            device.ok_or_else(|| Reply::Failed(format!("the driver no longer lists GPU {gpu}")))?;
        Rank::new(*device).map_err(|error| refusal(*gpu, error.into()))
    };
    let ranks = preparation.cards.iter().map(open).collect::<Result<_, _>>()?;
    let id = if preparation.makes_id { nccl.make_id().map_err(Reply::Failed)? } else { Vec::new() };
    Ok((nccl, ranks, id))
}

fn refusal(gpu: u32, halt: Halt) -> Reply {
    match halt {
        Halt::Driver(error) if error.is_unavailable() => Reply::Unable(format!(
            "GPU {gpu} is in exclusive mode, and NCCL needs a second process on it"
        )),
        Halt::Driver(error) if error.is_out_of_memory() => {
            Reply::Unable(format!("GPU {gpu} has too little free memory for NCCL"))
        }
        Halt::Driver(error) => Reply::Failed(format!("GPU {gpu}: {error}")),
        Halt::Nccl(error) => Reply::Failed(error),
    }
}

fn add(measured: &mut Measured, gpu: u32, Seen { gb_s, latency_ns, wrong }: Seen) {
    measured.gb_s = measured.gb_s.min(gb_s);
    measured.latency_ns = measured.latency_ns.max(latency_ns);
    if let Some(wrong) = wrong {
        measured.wrong.get_or_insert(format!("on GPU {gpu}, {wrong}"));
        measured.wrong_on.push(gpu);
    }
}
