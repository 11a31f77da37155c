"""Compares stressctl with perf_analyzer on the same Triton, without churn.

    scripts/servers/with-servers.sh python3 scripts/servers/benchmark.py target/release/stressctl

The two take turns, so that the machine's moods fall on both. Each figure is the median of the
rounds. CPU is the whole process's, over all the requests that Triton counted from it.
"""

import csv
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

URL = os.environ["TRITON_URL"]
URLS = {"http": URL, "grpc": os.environ["TRITON_GRPC"]}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
MODEL = "healthy"
ROUNDS = 3
SECONDS = 3


class Figures(NamedTuple):
    per_second: float
    p50_us: float
    cpu_us: float


def served() -> int:
    with OPENER.open(f"{URL}/v2/models/{MODEL}/stats") as response:
        return json.load(response)["model_stats"][0]["inference_count"]


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_us_per_request(command: list[str]) -> float:
    cpu, requests = children_cpu(), served()
    subprocess.run(command, check=True, capture_output=True)
    return 1e6 * (children_cpu() - cpu) / (served() - requests)


def ours(protocol: str, concurrency: int, folder: Path) -> Figures:
    flags = f"--workers {URLS[protocol]} --max-infers {concurrency}"
    flags += f" --warmup 1s --duration {SECONDS}s"
    cpu = cpu_us_per_request([sys.argv[1], *flags.split(), "--overwrite", "--out", str(folder)])
    infer = json.loads((folder / "summary.json").read_text())["infer"]
    return Figures(infer["per_second"], infer["e2e_ns"]["p50"] / 1e3, cpu)


def theirs(protocol: str, concurrency: int, folder: Path) -> Figures:
    # It measures three windows, each a fifth longer than it is told, and would go on if they differed.
    address = URLS[protocol].removeprefix(f"{protocol}://")
    flags = f"-m {MODEL} -i {protocol} -u {address} --concurrency-range {concurrency}"
    flags += f" --measurement-interval {1000 * SECONDS // 3} --stability-percentage 999"
    table = folder / "perf.csv"
    cpu = cpu_us_per_request([os.environ["PERF_ANALYZER"], *flags.split(), "-f", str(table)])
    [row] = csv.DictReader(table.read_text().splitlines())
    return Figures(float(row["Inferences/Second"]), float(row["p50 latency"]), cpu)


def main() -> None:
    OPENER.open(f"{URL}/v2/repository/models/{MODEL}/load", b"{}").close()
    print(f"{'':33}{'Infers/s':>10}{'p50 us':>10}{'CPU us':>10}")
    for protocol, concurrency in itertools.product(URLS, [1, 16]):
        with tempfile.TemporaryDirectory() as folder:
            rounds = [
                [tool(protocol, concurrency, Path(folder)) for tool in (ours, theirs)]
                for _ in range(ROUNDS)
            ]
        medians = [[statistics.median(figure) for figure in zip(*runs)] for runs in zip(*rounds)]
        ratios = [a / b for a, b in zip(*medians)]
        for name, row in zip(["stressctl", "perf_analyzer", "ratio"], [*medians, ratios]):
            cells = "".join(f"{figure:10.2f}" for figure in row)
            print(f"{protocol} concurrency {concurrency:<2} {name:13}{cells}", flush=True)


if __name__ == "__main__":
    main()
