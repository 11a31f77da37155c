"""What the test models do, on either server. A model's name picks its fault, if it has one."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

LEAK_BYTES = 16 << 20
LEVELS_OFF_AFTER = 3
SLOWER_BY_SECONDS = 0.004
WRONG_EVERY = 23
CACHED_SECONDS = 0.02

kept: list[bytes] = []


def count_load(name: str) -> int:
    """How often the model has been loaded. On disk, since Triton starts a process for each load."""
    tally = Path(os.environ["PLANTED_STATE"]) / name
    tally.parent.mkdir(exist_ok=True)
    with tally.open("ab") as file:
        file.write(b".")
    return tally.stat().st_size


def keep_in_this_process() -> None:
    kept.append(b"x" * LEAK_BYTES)


def keep_in_a_stray_process() -> None:
    """Triton ends a model's process on unloading it, so what is to leak must outlive that."""
    holder = f"import time; kept = b'x' * {LEAK_BYTES}; print(flush=True); time.sleep(3600)"
    stray = subprocess.Popen([sys.executable, "-S", "-c", holder], stdout=subprocess.PIPE)
    assert stray.stdout is not None
    stray.stdout.readline()


class Planted:
    def __init__(self, name: str) -> None:
        self.name = name
        self.loads = count_load(name)
        self.calls = 0
        self.leaks = name.startswith("leaky") or (
            name == "levels-off" and self.loads <= LEVELS_OFF_AFTER
        )

    def run(self, values: np.ndarray) -> np.ndarray:
        self.calls += 1
        if self.name == "slowing":
            time.sleep(self.loads * SLOWER_BY_SECONDS)
        if self.name == "cached":
            time.sleep(CACHED_SECONDS)
        if self.name == "wrong" and self.calls % WRONG_EVERY == 0:
            return values + 1
        return values
