#!/usr/bin/env python3
"""Runs a command on a stand-in for NVML that answers as a captured machine did.

    play.py CAPTURE COMMAND...

CAPTURE holds the output of `nvidia-smi -q` or `nvidia-smi -q -x`. Only passive checks can run.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import capture

STAND_IN = Path(__file__).resolve().parents[2] / "worker-cuda/stand-in"
# nvidia-smi gives the family, and NVML the compute capability.
CAPABILITIES = {
    "Volta": 70,
    "Turing": 75,
    "Ampere": 80,
    "Ada Lovelace": 89,
    "Hopper": 90,
    "Blackwell": 100,
}
RECOVERY_ACTIONS = ["None", "Reset", "Reboot", "Drain P2P", "Drain and Reset"]
FABRIC_STATES = [None, "Not Started", "In Progress", "Completed"]
# In the order of their bits.
REASONS = [
    "Idle|.*_gpu_idle",
    "Applications Clocks Setting|.*_applications_clocks_setting",
    "SW Power Cap|.*_reason_sw_power_cap",
    "HW Slowdown|.*_hw_slowdown",
    "Clocks Event Reasons/Sync Boost|.*_reason_sync_boost",
    "Clocks Event Reasons/SW Thermal Slowdown|.*_sw_thermal_slowdown",
    "HW Slowdown/HW Thermal Slowdown|.*_hw_thermal_slowdown",
    "HW Power Brake Slowdown|.*_hw_power_brake_slowdown",
    "Display Clock Setting|.*_display_clocks_setting",
]
POWER = "(?:GPU Power Readings|gpu_power_readings)"
# The stand-in's readings, and where each form of the output has them.
TEXTS = {
    "name": "Product Name|product_name",
    "uuid": "GPU UUID|uuid",
    "serial": "Serial Number|serial",
    "vbios": "VBIOS Version|vbios_version",
}
NUMBERS = {
    "link-generation": "PCIe Generation/Current|current_link_gen",
    "link-generation-max": "PCIe Generation/Max|max_link_gen",
    "link-width": "Link Width/Current|current_link_width",
    "link-width-max": "Link Width/Max|max_link_width",
    "replays": "Replays Since Reset|replay_counter",
    "utilization": "Utilization/GPU|gpu_util",
    "temperature": "GPU Current Temp|gpu_temp",
    "memory-temperature": "Memory Current Temp|memory_temp",
    "clock": "Clocks/SM|clocks/sm_clock",
    "clock-max": "Max Clocks/SM|max_clocks/sm_clock",
    "memory-clock-max": "Max Clocks/Memory|max_clocks/mem_clock",
    "temperature-limit": "GPU Max Operating Temp|gpu_temp_max_gpu_threshold",
    "memory-temperature-limit": "Memory Max Operating Temp|gpu_temp_max_mem_threshold",
    "temperature-margin": "GPU T.Limit Temp|gpu_temp_tlimit",
    "retired-single": "Retired Pages/Single Bit ECC|multiple_single_bit_retirement/retired_count",
    "retired-double": "Retired Pages/Double Bit ECC|double_bit_retirement/retired_count",
    "remapped-rows": "Remapped Rows/(?:Unc|C)orrectable Error|remapped_row_(?:corr|unc)",
    "memory-mib": "FB Memory Usage/Total|fb_memory_usage/total",
    "ecc-corrected": "ECC Errors/Volatile/.RAM Correctable|volatile/.ram_correctable",
    "ecc-uncorrected": "ECC Errors/Volatile/.RAM Uncorrectable.*|volatile/.ram_uncorrectable.*",
}
WATTS = {
    "power": f"{POWER}/(?:Instantaneous Power Draw|instant_power_draw|power_draw)",
    "power-limit": f"{POWER}/(?:Current Power Limit|current_power_limit)",
    "power-limit-default": f"{POWER}/(?:Default Power Limit|default_power_limit)",
}
MICROSECONDS = {
    "sw-thermal-ns": "Counters/SW Thermal Slowdown|.*_counters_sw_therm_slowdown",
    "hw-thermal-ns": "Counters/HW Thermal Slowdown|.*_counters_hw_therm_slowdown",
    "power-brake-ns": "Counters/HW Power Braking|.*_counters_hw_power_brake",
}
SWITCHES = {
    "mig": "MIG Mode/Current|current_mig",
    "retirement-pending": "Pending Page Blacklist|pending_retirement",
    "ecc-mode": "ECC Mode/Current|current_ecc",
    "remap-pending": "Remapped Rows/Pending|remapped_row_pending",
    "remap-failed": "Remapping Failure Occurred|remapped_row_failure",
    "sram-threshold": "SRAM Threshold Exceeded|sram_threshold_exceeded",
}


def readings(card: capture.Card) -> dict[str, str | float | None]:
    """`None` is a reading that the card does not support."""
    found: dict[str, str | float | None] = {name: card.text(at) for name, at in TEXTS.items()}
    found |= {name: card.number(at) for name, at in NUMBERS.items()}
    found |= {name: card.is_set(at) for name, at in SWITCHES.items()}
    for name, at in (WATTS | MICROSECONDS).items():
        number = card.number(at)
        found[name] = number and 1000 * number
    address = (card.text("PCI/Bus Id|pci_bus_id") or "0:0:0.0").split(".")[0].split(":")
    found |= {f"pci-{it}": int(part, 16) for it, part in zip(["domain", "bus", "device"], address)}
    action = card.text("GPU Recovery Action|gpu_recovery_action")
    return found | {
        "driver": card.driver,
        "capability": CAPABILITIES.get(
            card.text("Product Architecture|product_architecture") or ""
        ),
        "bus-width": None,
        "throttle": sum(bool(card.is_set(at)) << bit for bit, at in enumerate(REASONS)),
        "recovery-action": action and RECOVERY_ACTIONS.index(action),
        "processes": card.processes,
        "virtualization": card.text("Virtualization Mode|virtualization_mode") != "None",
        "fabric-state": FABRIC_STATES.index(card.text("Fabric/State|fabric/state")),
        "nvlinks": len(card.nvlinks),
        "nvlinks-up": sum(card.nvlinks),
    }


def build(folder: Path) -> None:
    library = folder / "libnvidia-ml.so.1"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
    subprocess.run([*compiler, "-o", str(library), str(STAND_IN / "nvml.cpp")], check=True)


def environment(cards: list[capture.Card], folder: Path) -> dict[str, str]:
    """Describes the cards in the folder, which holds the stand-in."""
    for index, card in enumerate(cards):
        for name, value in readings(card).items():
            text = value if isinstance(value, str) else "" if value is None else str(round(value))
            (folder / f"gpu{index}.{name}").write_text(text)
    own = dict.fromkeys(["LD_LIBRARY_PATH", "STAND_IN_FAULTS", "WORKER_CUDA_ROOT"], str(folder))
    return os.environ | own | {"STAND_IN_GPUS": str(len(cards))}


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch))
        machine = environment(capture.read(Path(sys.argv[1]))[0], Path(scratch))
        sys.exit(subprocess.run(sys.argv[2:], env=machine, check=False).returncode)
