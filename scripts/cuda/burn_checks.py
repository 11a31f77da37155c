"""The burn-in tests on every card: a sound one passes, a wrong bit is caught, and how fast."""

import importlib.util
import time
from contextlib import closing
from functools import partial
from typing import Any

from bench import Bench, Row, attempt, check, passed
from worker_process import Client, Failed

ARITHMETIC = ("bf16", "fp16", "fp8", "tf32", "fp32", "fp64", "fp64-tensor", "int8", "functions")
TESTS = (*ARITHMETIC, "on-chip", "memory", "pcie", "nvlink")
HEATERS = ("bf16", "fp16", "fp8")
# The share of PyTorch's rate that each should reach.
TARGETS = {"bf16": 1.0, "fp16": 1.0, "fp8": 1.0, "memory": 0.9, "pcie": 0.95}
POWER_TARGET = 0.95
# The speed rows show these, and they must not hide whether the results were right.
ALLOW_SLOW = ["--allow", "below-spec,slow-gpu"]


def check_passive(bench: Bench) -> list[Row]:
    began = time.monotonic()
    summary = passed(bench.stressctl("passive", ["check", "--level", "passive"], 30))
    took = time.monotonic() - began
    return [
        ("check --level passive", f"{len(summary['gpus'])} GPUs", "", "", "passed"),
        bench.target("its time", f"{took:.2f} s", "", "under 2 s", took < 2),
    ]


def check_planted(bench: Bench, address: str, test: str, model: int) -> str:
    """The worker flips a bit in each test's second Infer."""
    with closing(Client(address)) as client:
        client.register(model, f"burn/{test}", 1, 1)
        client.load(model)
        client.infer(model, 1, b"")
        try:
            client.infer(model, 1, b"")
        except Failed as error:
            if not str(error).startswith(f"{test}: "):
                raise
            client.infer(model, 1, b"")
            return "caught"
    raise Failed("the wrong bit went unseen")


def planted_rows(bench: Bench, skipped: dict[str, str]) -> list[Row]:
    rows: list[Row] = []
    with bench.worker("planted", ["--plant-wrong-bit", "--max-batch", "1"], 60) as address:
        for model, test in enumerate(TESTS):
            what = f"a wrong bit in {test}"
            if test in skipped:
                rows.append((what, "", "", "", f"skipped: {skipped[test]}"))
            else:
                rows += check(what, partial(check_planted, bench, address, test, model))
    return rows


def baseline_row(bench: Bench, test: str, value: float, ours: str) -> list[Row]:
    if importlib.util.find_spec("torch") is None:
        return [(test, ours, "", "", "skipped: PyTorch is missing")]
    import baselines

    theirs, share = baselines.RATES[test](), TARGETS[test]
    figures = ours, f"{theirs:.1f}, PyTorch", f">= {share:.0%}"
    return [bench.target(test, *figures, value >= share * theirs)]


def rate_rows(bench: Bench, rates: dict[str, Any]) -> list[Row]:
    rows: list[Row] = []
    for test in (test for test in TESTS if rates[test]["value"] is not None):
        value, unit, floor = (rates[test][key] for key in ("value", "unit", "floor"))
        ours = f"{value:.1f} {unit}"
        if floor is not None:
            rows.append(bench.target(test, ours, f"{floor:.1f}, floor", "over", value >= floor))
        elif not bench.on_stand_in:
            rows.append((test, ours, "", "", "no floor"))
        if test in TARGETS and not bench.on_stand_in:
            rows += attempt(f"{test} in PyTorch", partial(baseline_row, bench, test, value, ours))
    return rows


def power_row(bench: Bench, test: str) -> list[Row]:
    words = ["check", "--tests", test, "--duration", "10s", *ALLOW_SLOW]
    gpu = passed(bench.stressctl(f"power-{test}", words, 60))["gpus"][0]
    if gpu["rates"][test]["power_w"] is None or "power_limit_w" not in gpu["facts"]:
        raise Failed("the card's power or its limit cannot be read")
    watts, limit = gpu["rates"][test]["power_w"], float(gpu["facts"]["power_limit_w"])
    figures = f"{watts:.0f} W", f"{limit:.0f} W, limit", f">= {POWER_TARGET:.0%}"
    return [bench.target(f"power in {test}", *figures, watts >= POWER_TARGET * limit)]


def rows(bench: Bench) -> list[Row]:
    rates: dict[str, Any] = {}

    def check_quick() -> str:
        # On the stand-in, a test's Infer can take seconds more than its device time.
        patience = ["--stall-threshold", "60s"] if bench.on_stand_in else []
        summary = bench.stressctl("quick", ["check", *ALLOW_SLOW, *patience], 150)
        rates.update(summary["gpus"][0]["rates"])
        facts = passed(summary)["gpus"][0]["facts"]
        return f"{facts['sms_tested']} of {facts['sm_count']} SMs"

    rows = attempt("check --level passive", partial(check_passive, bench))
    rows += check("check --level quick", check_quick)
    skipped = {test: rate["skipped"] for test, rate in rates.items() if rate["skipped"]}
    rows += attempt("wrong bits", partial(planted_rows, bench, skipped))
    for test in (test for test in HEATERS if test not in skipped):
        rows += attempt(f"power in {test}", partial(power_row, bench, test))
    # Last, since PyTorch then stays on the card as another program.
    return rows + (attempt("rates", partial(rate_rows, bench, rates)) if rates else [])
