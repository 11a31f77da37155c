#!/usr/bin/env python3
"""Checks worker-cuda on one real GPU, and times it beside PyTorch. Needs no network.

It needs PyTorch, timm and compute-sanitizer, and uses the first of CUDA_VISIBLE_DEVICES.
The exit status is 1 if a check fails. A missed speed target is shown, and fails nothing.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import baselines
import timm
import torch
from safetensors.torch import load_file, save_file
from worker_process import Client, Failed, serving

ROOT = Path(__file__).resolve().parents[2]
NETWORKS = ("resnet18", "resnet50")
TOLERANCE = 1e-4
RESNET50_BYTES = 25_557_032 * 4
# These come to six minutes over all steps, which leaves two of the eight for PyTorch.
OUTPUTS_LIMIT_S, STRESS_LIMIT_S = 25, 30
SANITIZER_LIMIT_S = 35
# racecheck runs kernels 10,000 times slower, so it gets a few launches of each with shared memory.
SANITIZERS = [("memcheck", ""), ("synccheck", "")]
SANITIZERS += [("racecheck", kernel) for kernel in ("conv_64_rows", "conv_128_rows", "checksum")]
STAND_IN_PATIENCE = 10

Row = tuple[str, str, str, str, str]


@dataclass
class Bench:
    binaries: Path
    models: Path
    out: Path
    on_stand_in: bool

    def worker(
        self, name: str, flags: list[str], limit_s: int, under: tuple[str, ...] = ()
    ) -> AbstractContextManager[str]:
        command = [*under, str(self.binaries / "worker-cuda"), "--model-dir", str(self.models)]
        limit_s *= STAND_IN_PATIENCE if self.on_stand_in else 1
        return serving(command + flags, self.out / f"{name}.worker.log", limit_s)


def seeded_network(name: str, images: torch.Tensor) -> torch.nn.Module:
    model = timm.create_model(name)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            # timm starts each block's last gain at 0, which would hide the whole block.
            if norm.weight.any():
                torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
            else:
                torch.nn.init.uniform_(norm.weight, 0.1, 0.4)
            torch.nn.init.normal_(norm.bias, std=0.1)
            norm.momentum = 1.0
    model.train()(images)  # gives the batch norms real statistics
    return model.eval()


def check_outputs(bench: Bench, name: str) -> str:
    """Against timm in float64 at every batch size, and bit for bit between two sets of pages."""
    sizes = (1, 3) if bench.on_stand_in else (1, 2, 3, 4, 8, 16)
    images = torch.randn(max(sizes), 3, 224, 224)
    model = seeded_network(name, images)
    save_file(model.state_dict(), bench.models / f"{name}.safetensors")
    expected = model.double()(images.double())

    # One page more than a copy takes, so that the second copy's pages are out of order.
    flags = ["--checksums", "--cache-pages", "4" if name == "resnet18" else "8"]
    outputs = []
    with bench.worker(name, flags, OUTPUTS_LIMIT_S) as address, closing(Client(address)) as client:
        client.register(0, f"{name}.safetensors", 2, 4 if bench.on_stand_in else 16)
        for copy in range(2):
            client.load(copy)
            outputs.append([client.infer(copy, n, images[:n].numpy().tobytes()) for n in sizes])
            client.evict(copy)
    if outputs[0] != outputs[1]:
        raise Failed("other pages gave other bits")
    ours = torch.frombuffer(bytearray(b"".join(outputs[0])), dtype=torch.float32)
    timms = torch.cat([expected[:n].flatten() for n in sizes])
    error = float((ours - timms).abs().max() / timms.abs().max())
    if not error <= TOLERANCE:
        raise Failed(f"relative error {error:.1e}")
    return f"relative error {error:.1e}"


def check_with_sanitizer(bench: Bench, tool: str, kernel: str) -> str:
    folders = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"])
    if (sanitizer := shutil.which("compute-sanitizer", path=folders)) is None:
        raise Failed("compute-sanitizer is not on PATH")
    name = f"{tool}-{kernel}" if kernel else tool
    log = bench.out / f"{name}.log"
    log.unlink(missing_ok=True)
    under = (sanitizer, "--tool", tool, "--error-exitcode", "1", "--log-file", str(log))
    only = ("--kernel-name", f"kne={kernel}", "--launch-count", "6") if kernel else ()
    # At batch 4 either network launches every kernel.
    network = "resnet50" if tool == "memcheck" else "resnet18"
    flags = ["--checksums", "--cache-pages", "8", "--max-batch", "4"]
    worker = bench.worker(name, flags, SANITIZER_LIMIT_S, under + only)
    with worker as address, closing(Client(address)) as client:
        client.register(0, f"{network}_v2", 1, 4)
        client.load(0)
        client.infer(0, 3, torch.randn(3, 3, 224, 224).numpy().tobytes())
        client.evict(0)
    if "SUMMARY: 0 " not in log.read_text():
        raise Failed(f"see {log}")
    return "no errors"


def stress(bench: Bench, name: str, flags: list[str], worker_flags: list[str]) -> dict[str, Any]:
    """Runs stressctl, and returns the summary of a run that passed."""
    if bench.on_stand_in:
        flags = [*flags, "--timeout", "60s"]
    worker_flags = [*worker_flags, "--max-batch", "1"]
    with bench.worker(name, worker_flags, STRESS_LIMIT_S) as address:
        command = [str(bench.binaries / "stressctl"), "--workers", address, "--overwrite"]
        with (bench.out / f"{name}.log").open("w") as log:
            status = subprocess.run(
                [*command, "--out", str(bench.out / name), *flags],
                stdout=log,
                stderr=log,
                check=False,
                timeout=STRESS_LIMIT_S * (STAND_IN_PATIENCE if bench.on_stand_in else 1),
            ).returncode
    if status != 0:
        raise Failed(f"stressctl exited with {status}: see {log.name}")
    return json.loads((bench.out / name / "summary.json").read_text())


def check_verify(bench: Bench) -> str:
    # A CPU needs a smaller network and longer to come round to the same input again.
    slowly = ["--model", "resnet18", "--duration", "40s"] if bench.on_stand_in else []
    summary = stress(bench, "verify", ["--verify", *slowly], ["--checksums"])
    if summary["checks"]["corrupt-output"] != "passed":
        raise Failed("no outputs were compared")
    if summary["findings"] and not bench.on_stand_in:
        raise Failed(summary["findings"][0]["message"])
    return f"{summary['infer']['count']} Infers, {summary['load']['count']} loads"


def speed_rows(bench: Bench) -> list[Row]:
    both = stress(bench, "both-lanes", [], [])
    loads = stress(bench, "loads-alone", ["--no-infer"], [])
    infers = stress(bench, "infers-alone", ["--no-churn"], [])

    def ms(summary: dict[str, Any], action: str, percentile: str = "p50") -> float:
        return summary[action]["exec_ns"][percentile] / 1e6

    rows: list[Row] = []

    def add(what: str, ours: str, baseline: str, target: str, is_met: bool) -> None:
        if bench.on_stand_in:
            rows.append((what, "", "", target, "needs a GPU"))
        else:
            rows.append((what, ours, baseline, target, "met" if is_met else "MISSED"))

    copy_ms = eager_ms = graph_ms = float("nan")
    if not bench.on_stand_in:
        copy_ms = baselines.pinned_copy_ms(RESNET50_BYTES)
        weights = load_file(bench.models / "resnet50.safetensors")
        eager_ms, graph_ms = baselines.best_resnet50_ms(weights)

    for when, summary in (("alone", loads), ("beside Infers", both)):
        ours, plain = (RESNET50_BYTES / 1e6 / took for took in (ms(summary, "load"), copy_ms))
        figures = f"{ours:.1f} GB/s", f"{plain:.1f} GB/s, pinned copy"
        add(f"loads {when}", *figures, ">= 90%", ours >= 0.9 * plain)
    for how, theirs in (("eager", eager_ms), ("CUDA graph", graph_ms)):
        figures = f"{ms(infers, 'infer'):.3f} ms", f"{theirs:.3f} ms"
        add(f"ResNet-50 against PyTorch {how}", *figures, "faster", ms(infers, "infer") < theirs)
    for when, summary in (("alone", infers), ("beside loads", both)):
        p50, p99 = ms(summary, "infer"), ms(summary, "infer", "p99")
        figures = f"{p99:.3f} ms", f"{p50:.3f} ms, median"
        add(f"Infer p99 {when}", *figures, "within 2%", p99 <= 1.02 * p50)
    for lane in ("load", "infer"):
        busy = both[lane]["efficiency"]
        add(f"{lane} lane busy, both at once", f"{busy:.1%}", "", ">= 95%", busy >= 0.95)
    return rows


def attempt(what: str, step: Callable[[], list[Row]]) -> list[Row]:
    """One step's failure must not lose the others' results."""
    print(f"{what}...", file=sys.stderr, flush=True)
    try:
        return step()
    except (Failed, OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        return [(what, "", "", "", f"FAILED: {error}")]


def check(what: str, run: Callable[[], str]) -> list[Row]:
    return attempt(what, lambda: [(what, run(), "", "", "passed")])


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = partial(parser.add_argument, type=Path, metavar="DIR")
    add("--bin-dir", help="holds worker-cuda and stressctl (default: build them with cargo)")
    add("--out", default=ROOT / "runs" / "check-gpu", help="for logs (default: runs/check-gpu)")
    add("--stand-in", help="rehearse on the stand-in driver that was built there")
    flags = parser.parse_args()

    if flags.stand_in is None and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --stand-in rehearses without one")
    if flags.bin_dir is None:
        build = ["cargo", "build", "--release", "-p", "worker-cuda", "-p", "stressctl"]
        if shutil.which("cargo") is None or subprocess.call(build, cwd=ROOT) != 0:
            parser.error("cargo could not build the binaries; --bin-dir takes prebuilt ones")
        flags.bin_dir = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    for name in ("worker-cuda", "stressctl"):
        if not os.access(flags.bin_dir / name, os.X_OK):
            parser.error(f"{flags.bin_dir / name} is missing, or not executable")
    return flags


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    flags, began = parse_flags(), time.monotonic()
    if flags.stand_in:
        os.environ["LD_LIBRARY_PATH"] = str(flags.stand_in.resolve())
    flags.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    rows: list[Row] = [("", "worker-cuda", "baseline", "H100 target", "")]
    with tempfile.TemporaryDirectory() as models:
        bench = Bench(flags.bin_dir.resolve(), Path(models), flags.out, flags.stand_in is not None)
        for name in NETWORKS:
            rows += check(f"{name} against timm", partial(check_outputs, bench, name))
        for tool, kernel in SANITIZERS:
            what = f"{tool} {kernel}".strip()
            if bench.on_stand_in:
                rows.append((what, "", "", "", "needs a GPU"))
            else:
                rows += check(what, partial(check_with_sanitizer, bench, tool, kernel))
        rows += check("stressctl --verify", partial(check_verify, bench))
        rows += attempt("speed", partial(speed_rows, bench))

    card = "CPU stand-in" if flags.stand_in else torch.cuda.get_device_name()
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"{card}, PyTorch {torch.__version__}, {time.monotonic() - began:.0f} s"]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    (flags.out / "table.txt").write_text("\n".join(lines) + "\n")
    print(*lines, f"logs are in {flags.out}", sep="\n")
    return int(any(row[-1].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
