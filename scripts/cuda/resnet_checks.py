"""The ResNets on one card: outputs against timm's, the sanitizers, and speed beside PyTorch."""

import os
import shutil
from contextlib import closing
from functools import partial
from typing import Any

import baselines
import timm
import torch
from bench import Bench, Row, attempt, check
from safetensors.torch import load_file, save_file
from worker_process import Client, Failed

NETWORKS = ("resnet18", "resnet50")
TOLERANCE = 1e-4
RESNET50_BYTES = 25_557_032 * 4
OUTPUTS_LIMIT_S, SANITIZER_LIMIT_S = 25, 35
# racecheck runs kernels 10,000 times slower, so it gets a few launches of each with shared memory.
SANITIZERS = [("memcheck", ""), ("synccheck", "")]
SANITIZERS += [("racecheck", kernel) for kernel in ("conv_64_rows", "conv_128_rows", "checksum")]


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
    # The kernels run in the GPU's own process.
    children = ("--target-processes", "all")
    only = ("--kernel-name", f"kne={kernel}", "--launch-count", "6") if kernel else ()
    # At batch 4 either network launches every kernel.
    network = "resnet50" if tool == "memcheck" else "resnet18"
    flags = ["--checksums", "--cache-pages", "8", "--max-batch", "4"]
    worker = bench.worker(name, flags, SANITIZER_LIMIT_S, under + children + only)
    with worker as address, closing(Client(address)) as client:
        client.register(0, f"{network}_v2", 1, 4)
        client.load(0)
        client.infer(0, 3, torch.randn(3, 3, 224, 224).numpy().tobytes())
        client.evict(0)
    if "SUMMARY: 0 " not in log.read_text():
        raise Failed(f"see {log}")
    return "no errors"


def check_verify(bench: Bench) -> str:
    # A CPU needs a smaller network and longer to come round to the same input again.
    slowly = ["--model", "resnet18", "--duration", "40s"] if bench.on_stand_in else []
    summary = bench.stress("verify", ["--verify", *slowly], ["--checksums"])
    if summary["checks"]["corrupt-output"] != "passed":
        raise Failed("no outputs were compared")
    if summary["findings"] and not bench.on_stand_in:
        raise Failed(summary["findings"][0]["message"])
    return f"{summary['infer']['count']} Infers, {summary['load']['count']} loads"


def speed_rows(bench: Bench) -> list[Row]:
    both = bench.stress("both-lanes", [], [])
    loads = bench.stress("loads-alone", ["--no-infer"], [])
    infers = bench.stress("infers-alone", ["--no-churn"], [])
    # Each rules out a cause of slow Infers: other pages, or a launch beside a running one.
    brief = ["--no-churn", "--duration", "3s"]
    one_copy = bench.stress("one-copy", [*brief, "--copies", "1"], [])
    one_deep = bench.stress("one-deep", [*brief, "--max-infers", "1"], [])

    def ms(summary: dict[str, Any], action: str, percentile: str = "p50") -> float:
        return summary[action]["exec_ns"][percentile] / 1e6

    rows: list[Row] = []

    def add(what: str, ours: str, baseline: str, target: str, is_met: bool) -> None:
        rows.append(bench.target(what, ours, baseline, target, is_met))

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
    tails = {"alone": infers, "beside loads": both, "of one copy": one_copy, "one deep": one_deep}
    for when, summary in tails.items():
        p50, p99 = ms(summary, "infer"), ms(summary, "infer", "p99")
        figures = f"{p99:.3f} ms", f"{p50:.3f} ms, median"
        add(f"Infer p99 {when}", *figures, "within 2%", p99 <= 1.02 * p50)
    for lane in ("load", "infer"):
        busy = both[lane]["efficiency"]
        add(f"{lane} lane busy, both at once", f"{busy:.1%}", "", ">= 95%", busy >= 0.95)
    return rows


def rows(bench: Bench) -> list[Row]:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    rows: list[Row] = []
    for name in NETWORKS:
        rows += check(f"{name} against timm", partial(check_outputs, bench, name))
    for tool, kernel in SANITIZERS:
        what = f"{tool} {kernel}".strip()
        if bench.on_stand_in:
            rows.append((what, "", "", "", "needs a GPU"))
        else:
            rows += check(what, partial(check_with_sanitizer, bench, tool, kernel))
    rows += check("stressctl --verify", partial(check_verify, bench))
    return rows + attempt("speed", partial(speed_rows, bench))
