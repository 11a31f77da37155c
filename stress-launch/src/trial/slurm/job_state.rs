//! Every job state that `squeue` prints.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Waiting,
    Running,
    /// Its program is over, and it still holds its nodes.
    Ending,
    Ended,
}

/// A state's stage, and what it means where its name does not say.
pub fn lookup(state: &str) -> (Stage, &'static str) {
    use Stage::*;
    match state {
        "PENDING" => (Waiting, ""),
        "CONFIGURING" | "POWER_UP_NODE" => (Waiting, "its node is booting"),
        "REQUEUED" | "REQUEUE_FED" | "EXPEDITING" => (Waiting, "it was put back in the queue"),
        "REQUEUE_HOLD" | "SPECIAL_EXIT" => (Waiting, "it was put back in the queue and held"),
        "RESV_DEL_HOLD" => (Waiting, "it is held, since its reservation was deleted"),
        "RUNNING" | "RESIZING" | "SIGNALING" | "UPDATE_DB" => (Running, ""),
        "SUSPENDED" | "STOPPED" => (Running, "it is paused, and answers nothing"),
        "COMPLETING" | "STAGE_OUT" => (Ending, ""),
        "COMPLETED" | "CANCELLED" | "FAILED" => (Ended, ""),
        "TIMEOUT" => (Ended, "it reached Slurm's time limit"),
        "DEADLINE" => (Ended, "it could not finish by its deadline"),
        "NODE_FAIL" => (Ended, "its node failed"),
        "BOOT_FAIL" => (Ended, "its node did not boot"),
        "LAUNCH_FAILED" | "RECONFIG_FAIL" => (Ended, "Slurm could not launch it"),
        "PREEMPTED" => (Ended, "another job took its place"),
        "OUT_OF_MEMORY" => (Ended, "it needs more than its memory setting"),
        "REVOKED" => (Ended, "another cluster took it"),
        // Taken as alive, so that it is cancelled and waited for.
        _ => (Running, "a state that this version does not know"),
    }
}
