#!/usr/bin/env python3
"""Assembles the committed PTX as a driver would, for sm_75 and every newer family. Needs no GPU.

    pip install nvidia-cuda-nvcc
    scripts/cuda/assemble_ptx.py

It fails on an error, a warning, or a burn-in kernel that would run slowly: one that spills
registers, or whose wgmma instructions are serialised.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_ptx import KERNELS, TARGETS

OLDEST = 75
SLOW = re.compile(r"Performance Loss|[1-9]\d* bytes (spill|stack frame)")


def find_ptxas() -> Path:
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        sys.exit("error: first run: pip install nvidia-cuda-nvcc")
    return next(Path(file.locate()) for file in files if file.name == "ptxas")


def complaint(ptxas: Path, name: str, architecture: str) -> str:
    command = [str(ptxas), "--verbose", "--warning-as-error", f"--gpu-name=sm_{architecture}"]
    command += ["--output-file", os.devnull, str(KERNELS / name)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    is_slow = name != "kernels.ptx" and SLOW.search(run.stdout + run.stderr)
    if run.returncode == 0 and not is_slow:
        return ""
    return f"error: {name} for sm_{architecture}:\n{run.stdout}{run.stderr}"


def main() -> None:
    ptxas = find_ptxas()
    usage = subprocess.check_output([ptxas, "--help"], text=True)
    known = sorted({int(number) for number in re.findall(r"'sm_(\d+)'", usage)})
    if OLDEST not in known:
        sys.exit(f"error: {ptxas} does not list sm_{OLDEST}")
    jobs = []
    for name, (_, oldest) in TARGETS.items():
        if oldest.endswith("a"):
            jobs.append((name, oldest))
        else:
            jobs += [(name, str(each)) for each in known if each >= max(OLDEST, int(oldest))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        complaints = "".join(pool.map(lambda job: complaint(ptxas, *job), jobs))
    if complaints:
        sys.exit(complaints)
    print("assembled for", *dict.fromkeys(f"sm_{architecture}" for _, architecture in jobs))


if __name__ == "__main__":
    main()
