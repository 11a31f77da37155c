//! Stores two runs, reads one back, renders its report and compares the two.

use std::{collections::BTreeMap, error::Error, time::Duration};

use stress_controller::{Controller, policies::Stress};
use stress_report::{Comparison, RunWriter, StoredRun};
use worker_sim::Simulator;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let (before, after) = (folder.path().join("before"), folder.path().join("after"));
    for (path, model) in [(&before, "resnet18_v2"), (&after, "resnet50_v2")] {
        let writer = RunWriter::create(path, &BTreeMap::from([("model", model)]))?;
        let errors = writer.errors();
        let builder = Controller::builder().model(model, 40).duration(Duration::from_secs(3));
        let worker = Simulator::builder().build()?;
        builder.observer(writer).simulation([worker])?.run(Stress::default())?;
        errors.into_result()?;
    }

    let run = StoredRun::read(&after)?;
    let settings: BTreeMap<String, String> = run.settings()?;
    println!("{}: {}", settings["model"], run.summary().ok_or("it was killed")?);
    println!("its report is {} bytes of HTML\n", run.report_html().len());

    let comparison = Comparison::read(&before, &after, 0.05)?;
    println!("{comparison}");
    assert!(comparison.is_worse());
    Ok(())
}
