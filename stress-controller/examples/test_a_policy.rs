//! Tests a policy against an in-process `worker-sim` with a planted fault: does it come back after
//! the worker sends garbage, and is that reported?

use std::{error::Error, time::Duration};

use stress_controller::{
    Action, Completion, Context, Controller, GpuId, Policy, Refused, findings::Kind,
};
use worker_sim::Simulator;

/// Reloads one model until a load has succeeded on a second connection.
#[derive(Default)]
struct Reload {
    connections: u32,
}

impl Policy for Reload {
    fn gpu_ready(&mut self, cx: &mut Context<Self>, gpu: GpuId) -> Result<(), Refused> {
        self.connections += 1;
        cx.models().try_for_each(|model| cx.submit(gpu, Action::load(model)))
    }

    fn completed(&mut self, cx: &mut Context<Self>, done: Completion) -> Result<(), Refused> {
        if done.is_ok() && self.connections == 2 {
            cx.finish();
        }
        cx.submit(done.gpu(), Action::load(done.model()))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let simulator = Simulator::builder().fault("garbage:count=1".parse()?).build()?;
    let server = simulator.listen("127.0.0.1:0")?;
    let controller = Controller::builder()
        .worker(server.address().into())
        .model("resnet50_v2", 1)
        .duration(Duration::from_secs(60))
        .build()?;

    let (summary, policy) = controller.run(Reload::default()).await?;
    assert_eq!((policy.connections, summary.load.count, summary.actions.lost), (2, 1, 1));
    assert_eq!(summary.findings[0].kind, Kind::Protocol);
    println!("it came back after: {}", summary.findings[0].message);
    Ok(())
}
