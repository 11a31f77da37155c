#!/usr/bin/env python3
"""What --prometheus costs a run of many simulated GPUs, as ratios to runs without it.

The controller is the limit in these runs, so whatever the metrics take from it shows in the rate.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

GPUS_A_WORKER = 8


def scrape_until_it_ends(run: subprocess.Popen[str], every_s: float) -> list[tuple[float, int]]:
    """Gives each scrape's seconds and bytes."""
    assert run.stderr
    url = run.stderr.readline().removeprefix("metrics are at ").strip()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    scrapes: list[tuple[float, int]] = []
    while True:
        time.sleep(every_s)
        began = time.monotonic()
        try:
            size = len(opener.open(url, timeout=60).read())
        except OSError:
            return scrapes
        scrapes.append((time.monotonic() - began, size))


def measure(flags: argparse.Namespace, is_scraped: bool) -> tuple[float, float]:
    """Gives actions a second, and the process's CPU time for each. Every run has fresh workers."""
    count = flags.gpus // GPUS_A_WORKER
    fleet = f"worker-sim --port 0 --workers {count} --gpus {GPUS_A_WORKER} --until-stdin-closes"
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [flags.program, *fleet.split()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as workers,
    ):
        assert workers.stdout
        addresses = ",".join(workers.stdout.readline().split()[-1] for _ in range(count))
        line = f"--workers {addresses} --copies 4 --warmup 3s --duration {flags.seconds}s"
        line += " --timeout 1m --connect-timeout 1m" + " --prometheus 0" * is_scraped
        command = [flags.program, *line.split(), "--out", folder]
        run = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        scrapes = scrape_until_it_ends(run, flags.every) if is_scraped else []
        run.communicate()
        summary = json.loads((Path(folder) / "summary.json").read_text())
    rate = sum(summary[action]["per_second"] for action in ["load", "infer", "evict"])
    cpu_ns = summary["controller"]["cpu_user_ns"] + summary["controller"]["cpu_system_ns"]
    cost_ns = cpu_ns / summary["actions"]["sent"]
    print(f"{'with' if is_scraped else 'without':8} {rate:,.0f} actions/s, {cost_ns:,.0f} ns each")
    if scrapes:
        took_s, size = statistics.median(it[0] for it in scrapes), max(it[1] for it in scrapes)
        print(f"{'':8} {len(scrapes)} scrapes of {size / 1e6:.1f} MB, median {1e3 * took_s:.0f} ms")
    return rate, cost_ns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="a release build of stressctl")
    parser.add_argument("--gpus", type=int, default=8000)
    parser.add_argument("--seconds", type=int, default=20, help="the length of each run")
    parser.add_argument("--every", type=float, default=5, help="seconds between scrapes")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    rounds = [(measure(flags, False), measure(flags, True)) for _ in range(flags.rounds)]
    for index, name in enumerate(["actions a second", "CPU for each action"]):
        ratios = sorted(scraped[index] / plain[index] for plain, scraped in rounds)
        spread = f"from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}, with over without: {statistics.median(ratios):.2f}, {spread}")


if __name__ == "__main__":
    main()
