"""Writes the servers' model repositories into a folder, and prints the ports for them to use."""

import json
import shutil
import socket
import sys
from pathlib import Path

# Each tensor's datatype, and its shape without the batch.
Tensors = dict[str, list[int]]

INTEGERS = [f"{sign}INT{bits}" for sign in ["", "U"] for bits in [8, 16, 32, 64]]
DATATYPES = ["BOOL", *INTEGERS, "FP16", "FP32", "FP64", "BYTES"]
PLAIN = ["healthy", "healthy-too", "leaky", "levels-off", "slowing", "wrong", "v2+int8"]
MODELS: dict[str, Tensors] = {name: {"FP32": [16]} for name in PLAIN}
MODELS["every-type"] = {datatype: [2, -1] for datatype in DATATYPES}
# Plain models but for these settings, which only Triton has.
TRITON_SETTINGS = {
    "cached": "response_cache { enable: true }",
    "decoupled": "model_transaction_policy { decoupled: true }",
    "optional": 'input { name: "unwanted" data_type: TYPE_FP32 dims: [1] optional: true }',
    "sequence": "sequence_batching { max_sequence_idle_microseconds: 600000000 }",
    "tuned": 'dynamic_batching { } parameters { key: "empty" value { string_value: "" } }',
    "pre": "",
    "leaky-step": "",
    "upgraded": "",
}
ENSEMBLES = {"ens": "pre", "leaky-ens": "leaky-step", "cached-ens": "cached"}


def write_for_triton(folder: Path, tensors: Tensors, settings: str = "", versions: int = 1) -> None:
    for version in range(1, versions + 1):
        (folder / str(version)).mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("triton_model.py"), folder / f"{version}/model.py")
        shutil.copy(Path(__file__).with_name("planted.py"), folder / str(version))
    lines = ['backend: "python"', "max_batch_size: 8", "instance_group { kind: KIND_CPU }", settings]
    for datatype, dims in tensors.items():
        kind = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
        for side in ["in", "out"]:
            lines.append(f'{side}put {{ name: "{side}_{datatype}" data_type: {kind} dims: {dims} }}')
    (folder / "config.pbtxt").write_text("\n".join(lines))


def write_ensemble(folder: Path, step: str) -> None:
    (folder / "1").mkdir(parents=True)
    lines = ['platform: "ensemble"', "max_batch_size: 8"]
    maps = ""
    for side in ["in", "out"]:
        lines.append(f'{side}put {{ name: "{side}_FP32" data_type: TYPE_FP32 dims: [16] }}')
        maps += f' {side}put_map {{ key: "{side}_FP32" value: "{side}_FP32" }}'
    lines.append(f'ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1{maps} }} }}')
    (folder / "config.pbtxt").write_text("\n".join(lines))


def write_for_mlserver(folder: Path, tensors: Tensors) -> None:
    folder.mkdir(parents=True)
    inputs = [
        {"name": f"in_{datatype}", "datatype": datatype, "shape": [-1, *dims]}
        for datatype, dims in tensors.items()
    ]
    settings = {"name": folder.name, "implementation": "mlserver_model.Model", "inputs": inputs}
    (folder / "model-settings.json").write_text(json.dumps(settings))


def main(work: Path) -> None:
    for name, tensors in MODELS.items():
        write_for_triton(work / "triton" / name, tensors)
        write_for_mlserver(work / "mlserver" / name, tensors)
    write_for_triton(work / "fixed" / "healthy", MODELS["healthy"])
    for name, extra in TRITON_SETTINGS.items():
        write_for_triton(work / "triton" / name, MODELS["healthy"], extra)
    for name, step in ENSEMBLES.items():
        write_ensemble(work / "triton" / name, step)
    write_for_triton(work / "triton" / "half", {"FP16": [2]})
    write_for_triton(work / "triton" / "twice", MODELS["healthy"], "version_policy { all { } }", 2)

    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(10)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    settings = {
        "host": "127.0.0.1",
        "http_port": ports[0],
        "metrics_port": ports[2],
        "grpc_port": ports[1],
        "parallel_workers": 0,
        "load_models_at_startup": False,
        "debug": False,
    }
    (work / "mlserver" / "settings.json").write_text(json.dumps(settings))
    print(*ports)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
