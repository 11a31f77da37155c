#!/usr/bin/env python3
"""Checks worker-cuda on real GPUs, and times it beside PyTorch. Needs no network.

It takes about three minutes, and leaves one archive to send back. Without PyTorch, it leaves out the
comparisons. Figures are the first card's. The exit status is 1 if a check fails. A missed speed
target is shown, and fails nothing.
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
# The ResNets also need PyTorch, timm and compute-sanitizer, and take up to 8 minutes.
PARTS = ("burn", "resnet")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=PARTS, help="the burn-in tests (default), or the ResNets")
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
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    try:
        return subprocess.check_output(query, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        sys.exit("error: nvidia-smi is missing or sees no GPU; --stand-in rehearses without one")


def main() -> int:
    flags, began = parse_flags(), time.monotonic()
    card = "CPU stand-in" if flags.stand_in else describe_card()
    if flags.stand_in:
        os.environ["LD_LIBRARY_PATH"] = str(flags.stand_in.resolve())
    flags.out.mkdir(parents=True, exist_ok=True)

    rows: list[Row] = [("", "worker-cuda", "baseline", "H100 target", "")]
    with tempfile.TemporaryDirectory() as models:
        bench = Bench(flags.bin_dir.resolve(), Path(models), flags.out, flags.stand_in is not None)
        rows += importlib.import_module(f"{flags.only or 'burn'}_checks").rows(bench)

    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"{card}, {time.monotonic() - began:.0f} s"]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    (flags.out / "table.txt").write_text("\n".join(lines) + "\n")
    archive = shutil.make_archive(str(flags.out.resolve()), "gztar", flags.out)
    print(*lines, f"send back {archive}, which names this host and its cards' serials", sep="\n")
    return int(any(row[-1].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
