//! Times a few requests on idle servers, for a search or a sweep to start from.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use stress_controller::{Endpoint, Observer, Stopper, report::Interval};
use stress_launch::Failure;
use tokio_util::sync::CancellationToken;

use crate::{
    flags::{FleetFlags, LoadFlags},
    run,
    terminal::say,
};

/// The first may find the server cold.
const REQUESTS: u64 = 3;
/// After this long, one is enough.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Default)]
pub struct LoneRequest {
    /// `None` if none succeeded.
    pub takes: Option<Duration>,
    /// How long the run's models take to load, if they are not loaded.
    pub loading: Duration,
}

/// Other workers have profiles, and are not asked.
pub fn measure(
    fleet: &FleetFlags,
    load: &LoadFlags,
    workers: &[Endpoint],
    interrupt: &CancellationToken,
) -> Result<LoneRequest, Failure> {
    if !workers.iter().any(Endpoint::is_server) {
        return Ok(LoneRequest::default());
    }
    let mut load = load.clone();
    (load.max_infers, load.no_churn) = (Some(1), true);
    let (stopper, left) = (Arc::<OnceLock<_>>::default(), REQUESTS * workers.len() as u64);
    let counter =
        Counter { stopper: stopper.clone(), left, has_any: false, limit: fleet.load_timeout.0 };
    let builder = load.apply(fleet.builder().workers(workers.to_vec()));
    let builder = builder.warmup(Duration::ZERO).interval(Duration::from_millis(100));
    let controller = builder.observer(counter).build()?;
    stopper.get_or_init(|| controller.stopper());
    say("timing one request at a time".into());
    let (summary, _) =
        run::execute(controller, load.stress(None, &Default::default())?, interrupt)?;
    let rounds = summary.models.len().div_ceil(load.max_loads as usize) as u32;
    Ok(LoneRequest {
        takes: summary.infer.e2e_ns.map(|times| Duration::from_nanos(times.min)),
        loading: summary
            .load
            .e2e_ns
            .map_or(Duration::ZERO, |it| Duration::from_nanos(it.max) * rounds),
    })
}

struct Counter {
    stopper: Arc<OnceLock<Stopper>>,
    left: u64,
    has_any: bool,
    limit: Duration,
}

impl Observer for Counter {
    fn interval(&mut self, Interval { infer, load, tokens, end_ns, .. }: &Interval) {
        let ended = infer.count + infer.errors + tokens.as_ref().map_or(0, |it| it.abandoned);
        self.left = self.left.saturating_sub(ended);
        self.has_any |= ended > 0;
        let limit = if self.has_any { PATIENCE } else { self.limit };
        if self.left == 0 || load.errors > 0 || Duration::from_nanos(*end_ns) >= limit {
            self.stopper.get().into_iter().for_each(Stopper::stop);
        }
    }
}
