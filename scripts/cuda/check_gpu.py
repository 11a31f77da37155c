#!/usr/bin/env python3
"""Checks worker-cuda on real GPUs, and times it beside PyTorch. Needs no network.

It needs PyTorch, and for the ResNets timm and compute-sanitizer. Figures are the first card's.
The exit status is 1 if a check fails. A missed speed target is shown, and fails nothing.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench import Bench, Row

ROOT = Path(__file__).resolve().parents[2]
# In this order, since the ResNets hide every card but the first.
PARTS = ("burn", "resnet")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=PARTS, help="the burn-in tests, or the ResNets")
    add = partial(parser.add_argument, type=Path, metavar="DIR")
    add("--bin-dir", help="holds stressctl (default: build it with cargo)")
    add("--out", default=ROOT / "runs" / "check-gpu", help="for logs (default: runs/check-gpu)")
    add("--stand-in", help="rehearse on the stand-in driver that was built there")
    flags = parser.parse_args()

    if flags.bin_dir is None:
        build = ["cargo", "build", "--release", "-p", "stressctl"]
        if shutil.which("cargo") is None or subprocess.call(build, cwd=ROOT) != 0:
            parser.error("cargo could not build stressctl; --bin-dir takes a prebuilt one")
        flags.bin_dir = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    if not os.access(flags.bin_dir / "stressctl", os.X_OK):
        parser.error(f"{flags.bin_dir / 'stressctl'} is missing, or not executable")
    return flags


def describe_card() -> str:
    """From another process, so that this one holds no memory on the card while it is tested."""
    code = "import torch; print(f'{torch.cuda.get_device_name()}, PyTorch {torch.__version__}')"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit("error: PyTorch is missing or sees no GPU; --stand-in rehearses without one")
    return run.stdout.strip()


def main() -> int:
    flags, began = parse_flags(), time.monotonic()
    card = "CPU stand-in" if flags.stand_in else describe_card()
    if flags.stand_in:
        os.environ["LD_LIBRARY_PATH"] = str(flags.stand_in.resolve())
    flags.out.mkdir(parents=True, exist_ok=True)

    rows: list[Row] = [("", "worker-cuda", "baseline", "H100 target", "")]
    with tempfile.TemporaryDirectory() as models:
        bench = Bench(flags.bin_dir.resolve(), Path(models), flags.out, flags.stand_in is not None)
        for part in [flags.only] if flags.only else PARTS:
            rows += importlib.import_module(f"{part}_checks").rows(bench)

    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"{card}, {time.monotonic() - began:.0f} s"]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    (flags.out / "table.txt").write_text("\n".join(lines) + "\n")
    print(*lines, f"logs are in {flags.out}", sep="\n")
    return int(any(row[-1].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
