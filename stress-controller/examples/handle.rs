//! A controller as async code: time each batch size on every GPU, one task for each GPU.
//!
//! `cargo run --example handle -- HOST:PORT`; with no address, it starts a simulated worker.

use std::error::Error;

use stress_controller::{Action, Controller, GpuId, Handle, Refused};

async fn time_batches(handle: Handle, gpu: GpuId) -> Result<(), Refused> {
    let model = handle.models()[0];
    let profile = handle.profile(gpu, model);
    handle.submit(gpu, Action::load(model))?.await;
    for batch in profile.batch_sizes() {
        let done = handle.submit(gpu, Action::infer(model).batch(batch))?.await;
        let (promised, delivered) = (profile.exec_time(batch), done.device_time());
        println!(
            "GPU {}, batch {batch}: promised {promised:?}, delivered {delivered:?}",
            gpu.index()
        );
    }
    handle.submit(gpu, Action::evict(model))?.await;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let simulated = worker_sim::Simulator::builder().gpus(2).build()?.listen("127.0.0.1:0")?;
    let worker = std::env::args().nth(1).unwrap_or_else(|| simulated.address().to_string());

    let controller =
        Controller::builder().worker(worker.parse()?).model("resnet50_v2", 1).build()?;
    let handle = controller.connect().await?;
    let spawn = |gpu| tokio::spawn(time_batches(handle.clone(), gpu));
    for task in handle.gpus().into_iter().map(spawn).collect::<Vec<_>>() {
        task.await??;
    }
    println!("{}", handle.finish().await);
    Ok(())
}
