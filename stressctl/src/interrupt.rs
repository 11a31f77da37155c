//! Ctrl-C and SIGTERM: the first drains the run, and the second exits at once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use stress_controller::Stopper;

use crate::{
    exit::{Failure, Status},
    output::console,
};

#[derive(Default)]
struct State {
    is_interrupted: bool,
    run: Option<Stopper>,
}

/// Install it once; it can then watch any number of runs, one after another.
#[derive(Clone)]
pub struct Interrupt(Arc<Mutex<State>>);

impl Interrupt {
    pub fn install() -> Result<Self, Failure> {
        let cannot = |error| Failure::could_not_start(format!("cannot handle signals: {error}"));
        let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(cannot)?;
        let interrupt = Self(Arc::default());
        let shared = interrupt.clone();
        let listen = move || {
            for _ in signals.forever() {
                if shared.is_set() {
                    signal_hook::low_level::exit(Status::Failed as i32);
                }
                shared.set();
                console::say(
                    "\nstopping once outstanding actions end; interrupt again to exit at once"
                        .into(),
                );
            }
        };
        std::thread::Builder::new().name("signals".into()).spawn(listen).map_err(cannot)?;
        Ok(interrupt)
    }

    /// Stops this run when an interrupt comes, or now if one has.
    pub fn watch(&self, run: Stopper) {
        let mut state = self.state();
        if state.is_interrupted {
            run.stop();
        }
        state.run = Some(run);
    }

    /// Acts as a first interrupt does.
    pub fn set(&self) {
        let mut state = self.state();
        state.is_interrupted = true;
        state.run.iter().for_each(Stopper::stop);
    }

    pub fn is_set(&self) -> bool {
        self.state().is_interrupted
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
