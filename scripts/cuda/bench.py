"""What the checks on a real card share: the binaries, their logs, and the table's rows."""

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker_process import Failed, serving

STAND_IN_PATIENCE = 10

Row = tuple[str, str, str, str, str]


@dataclass
class Bench:
    binaries: Path
    models: Path
    out: Path
    on_stand_in: bool

    def patience(self, limit_s: int) -> int:
        return limit_s * (STAND_IN_PATIENCE if self.on_stand_in else 1)

    def worker(
        self, name: str, flags: list[str], limit_s: int, under: tuple[str, ...] = ()
    ) -> AbstractContextManager[str]:
        command = [*under, str(self.binaries / "stressctl"), "worker-cuda"]
        command += ["--model-dir", str(self.models), *flags]
        return serving(command, self.out / f"{name}.worker.log", self.patience(limit_s))

    def stressctl(self, name: str, words: list[str], limit_s: int) -> dict[str, Any]:
        """The summary of a run that reached a verdict, whichever it was."""
        command = [str(self.binaries / "stressctl"), *words]
        command += ["--overwrite", "--out", str(self.out / name)]
        command += ["--timeout", "60s"] if self.on_stand_in else []
        with (self.out / f"{name}.log").open("w") as log:
            limit_s = self.patience(limit_s)
            run = subprocess.run(command, stdout=log, stderr=log, check=False, timeout=limit_s)
        if run.returncode not in (0, 1):
            raise Failed(f"stressctl exited with {run.returncode}: see {log.name}")
        return json.loads((self.out / name / "summary.json").read_text())

    def stress(
        self, name: str, flags: list[str], worker_flags: list[str], limit_s: int = 30
    ) -> dict[str, Any]:
        """The summary of an ordinary run that passed."""
        with self.worker(name, [*worker_flags, "--max-batch", "1"], limit_s) as address:
            return passed(self.stressctl(name, ["--workers", address, *flags], limit_s))

    def target(self, what: str, ours: str, baseline: str, target: str, is_met: bool) -> Row:
        if self.on_stand_in:
            return (what, "", "", target, "needs a GPU")
        return (what, ours, baseline, target, "met" if is_met else "MISSED")


def passed(summary: dict[str, Any]) -> dict[str, Any]:
    if summary["verdict"] != "pass":
        raise Failed("; ".join(finding["message"] for finding in summary["findings"]))
    return summary


def attempt(what: str, step: Callable[[], list[Row]]) -> list[Row]:
    """One step's failure must not lose the others' results."""
    print(f"{what}...", file=sys.stderr, flush=True)
    try:
        return step()
    except (Failed, OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        return [(what, "", "", "", f"FAILED: {error}")]


def check(what: str, run: Callable[[], str]) -> list[Row]:
    return attempt(what, lambda: [(what, run(), "", "", "passed")])
