//! The engine with no sockets: runs in virtual time, beside the codec's share of the same work.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use benches::median;
use bytes::{BufMut, BytesMut};
use clockwork_proto::*;
use stress_controller::{Controller, policies::Stress};
use worker_sim::Simulator;

/// Encoding and decoding one Infer and its result, as the two ends do between them.
fn codec_ns() -> f64 {
    fn there_and_back<M: Message>(message: &M, queue: &mut FrameQueue, stream: &mut BytesMut) {
        queue.push(black_box(message), ClockSync::new().stamp(1)).unwrap();
        stream.put(queue);
        black_box(Frame::<M>::decode(stream)).unwrap();
    }
    let (action, reply) = (Action::Infer(Infer::default()), Reply::Infer(InferResult::default()));
    let (mut queue, mut stream, began) = (FrameQueue::new(), BytesMut::new(), Instant::now());
    for _ in 0..1_000_000 {
        there_and_back(&action, &mut queue, &mut stream);
        there_and_back(&reply, &mut queue, &mut stream);
    }
    began.elapsed().as_nanos() as f64 / 1e6
}

fn main() {
    let baseline = median(3, codec_ns, |&ns| ns);
    println!("the codec alone, both ends: {baseline:.0} ns an action");
    for (gpus, seconds) in [(2, 3600), (64, 60), (1024, 4)] {
        let builder =
            Controller::builder().model("resnet50_v2", 40).duration(Duration::from_secs(seconds));
        let simulation =
            builder.simulation([Simulator::builder().gpus(gpus).build().unwrap()]).unwrap();
        let began = Instant::now();
        let (summary, _) = simulation.run(Stress::default()).unwrap();
        let (took, sent) = (began.elapsed(), summary.actions.sent);
        let each = took.as_nanos() as f64 / sent as f64;
        println!(
            "{gpus:4} GPUs, {seconds:4} s: {sent} actions in {took:.1?}; {each:.0} ns each, simulator included ({:.1}x)",
            each / baseline
        );
    }
}
