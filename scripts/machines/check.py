#!/usr/bin/env python3
"""Runs a passive check on each captured machine, and holds every fact that it read to the capture.

check.py STRESSCTL CAPTURE...
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import capture
import play

# nvidia-smi does not print these.
UNPRINTED = {"host", "compute_capability", "xids", "programs"}
NUMBERS = {
    "pcie_replays": "replays",
    "utilization_pct": "utilization",
    "temperature_c": "temperature",
    "memory_temperature_c": "memory-temperature",
    "clock_mhz": "clock",
    "clock_max_mhz": "clock-max",
    "memory_clock_mhz": "memory-clock-max",
    "memory_mib": "memory-mib",
    "memory_temperature_limit_c": "memory-temperature-limit",
    "remapped_rows": "remapped-rows",
    "ecc_corrected": "ecc-corrected",
    "ecc_uncorrected": "ecc-uncorrected",
}
WATTS = {
    "power_w": "power",
    "power_limit_w": "power-limit",
    "power_limit_default_w": "power-limit-default",
}
FLAGS = {
    "retirement_pending": "retirement-pending",
    "remap_pending": "remap-pending",
    "remap_failed": "remap-failed",
    "sram_threshold_exceeded": "sram-threshold",
}


def printed(card: capture.Card) -> dict[str, str | float | None]:
    """Each fact as nvidia-smi printed it, without going through NVML's units and codes."""
    facts: dict[str, str | float | None] = {name: card.text(at) for name, at in play.TEXTS.items()}
    facts |= {fact: card.number(play.NUMBERS[name]) for fact, name in NUMBERS.items()}
    facts |= {fact: card.number(play.WATTS[name]) for fact, name in WATTS.items()}
    facts |= {fact: card.is_set(play.SWITCHES[name]) for fact, name in FLAGS.items()}
    for fact, end in [("pcie_link", ""), ("pcie_link_max", "-max")]:
        generation, width = (
            card.text(play.NUMBERS[f"link-{it}{end}"]) for it in ["generation", "width"]
        )
        facts[fact] = generation and width and f"Gen{generation} x{width.rstrip('x')}"
    active = [
        key for key, it in card.values.items() if it == "Active" and re.search("(?i)reasons/", key)
    ]
    reasons = [re.sub(".*(/|_reason_)", "", key).lower().replace(" ", "_") for key in active]
    ecc, action = card.is_set(play.SWITCHES["ecc-mode"]), card.text("(?i:gpu.recovery.action)")
    mig, fabric = card.is_set(play.SWITCHES["mig"]), card.text("Fabric/State|fabric/state")
    margin = card.number(play.NUMBERS["temperature-margin"])
    degrees = card.number(play.NUMBERS["temperature"]) or 0
    times, numbers = play.MICROSECONDS, play.NUMBERS
    return facts | {
        "mig_mode": None if mig is None else "on" if mig else "off",
        "fabric_state": fabric and fabric.lower(),
        "temperature_limit_c": card.number(numbers["temperature-limit"])
        or (margin and degrees + margin),
        "retired_pages": card.number(f"{numbers['retired-single']}|{numbers['retired-double']}"),
        "thermal_slowdown_us": card.number(f"{times['sw-thermal-ns']}|{times['hw-thermal-ns']}"),
        "power_brake_us": card.number(times["power-brake-ns"]),
        "driver": card.driver,
        "pci_address": (card.text("PCI/Bus Id|pci_bus_id") or "")[4:],
        "ecc_mode": None if ecc is None else "on" if ecc else "off",
        "throttle_reasons": ",".join(it for it in reasons if "idle" not in it) or "none",
        "recovery_action": action and action.lower().replace(" ", "-"),
        "other_processes": card.processes,
        "nvlinks": len(card.nvlinks) or None,
        "nvlinks_up": sum(card.nvlinks) if card.nvlinks else None,
    }


def agrees(read: str | None, wanted: str | float | None) -> bool:
    if read is None or wanted is None or isinstance(wanted, str):
        return read == wanted
    return abs(float(read) - wanted) < 0.051


def check(program: str, name: str, cards: list[capture.Card], folder: Path) -> list[str]:
    command = [program, "check", "--level", "passive", "--out", str(folder / "run"), "--overwrite"]
    machine = play.environment(cards, folder)
    ran = subprocess.run(
        command, env=machine, capture_output=True, text=True, timeout=120, check=False
    )
    if ran.returncode or "\nverdict: PASS\n" not in ran.stdout:
        return [f"it is no plain pass:\n{ran.stdout}{ran.stderr}"]
    gpus = json.loads((folder / "run/summary.json").read_text())["gpus"]
    problems = []
    for gpu, card in zip(gpus, cards, strict=True):
        read, wanted = gpu["facts"], printed(card)
        for key in sorted({*read, *wanted} - UNPRINTED):
            if not key.startswith("test_") and not agrees(read.get(key), wanted.get(key)):
                problems.append(
                    f"GPU {gpu['gpu']}: {key} is {read.get(key)}, not {wanted.get(key)}"
                )
    print(f"{name}: {len(gpus)} x {gpus[0]['facts']['name']}, {len(gpus[0]['facts'])} facts, PASS")
    return problems


def main(program: str, files: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        play.build(Path(scratch))
        problems = [
            f"{file.name}: {problem}"
            for file in files
            for cards in capture.read(file)
            for problem in check(program, file.name, cards, Path(scratch))
        ]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1], [Path(name) for name in sys.argv[2:]])
