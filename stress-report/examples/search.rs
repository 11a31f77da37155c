//! Finds the highest rate at which a simulated GPU meets an SLO, in virtual time.

use std::{error::Error, time::Duration};

use stress_controller::{Controller, policies::OpenLoop};
use stress_report::{Search, SearchSettings};
use worker_sim::Simulator;

fn main() -> Result<(), Box<dyn Error>> {
    let slo = Duration::from_millis(15);
    let mut search = Search::new(slo, &SearchSettings::default())?;
    while let Some(probe) = search.next_probe() {
        let policy = OpenLoop::at_rate(probe.rate()).slo(slo).preload(true).build()?;
        let builder = probe.attach(Controller::builder().model("resnet50_v2", 2));
        // With real workers, `builder.build()` gives a controller, which has a stopper too.
        let simulation = builder.simulation([Simulator::builder().build()?])?;
        probe.stop_with(simulation.stopper());
        let (summary, _) = simulation.run(policy)?;
        search.record(probe, &summary);
    }
    println!("{search}");
    Ok(())
}
