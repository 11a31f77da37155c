//! A controller as a policy: load one model on each GPU, then keep an Infer running there.
//!
//! `cargo run --example policy -- HOST:PORT`; with no address, it starts a simulated worker.

use std::{error::Error, time::Duration};

use stress_controller::{Action, Completion, Context, Controller, GpuId, Policy, Refused};

struct KeepBusy;

impl Policy for KeepBusy {
    fn gpu_ready(&mut self, cx: &mut Context<Self>, gpu: GpuId) -> Result<(), Refused> {
        let model = cx.models().next().expect("one model was registered");
        cx.submit_then(gpu, Action::load(model), |me, cx, done| {
            println!("{:?} loaded it in {:?}", cx.gpu(done.gpu()), done.end_to_end());
            me.completed(cx, done)
        })
    }

    fn completed(&mut self, cx: &mut Context<Self>, done: Completion) -> Result<(), Refused> {
        if done.is_ok() {
            cx.submit(done.gpu(), Action::infer(done.model()))?;
        }
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let simulated = worker_sim::Simulator::builder().gpus(2).build()?.listen("127.0.0.1:0")?;
    let worker = std::env::args().nth(1).unwrap_or_else(|| simulated.address().to_string());

    let controller = Controller::builder()
        .worker(worker.parse()?)
        .model("resnet50_v2", 1)
        .duration(Duration::from_secs(1))
        .build()?;
    let (summary, _policy) = controller.run(KeepBusy).await?;
    println!("{summary}");
    Ok(())
}
