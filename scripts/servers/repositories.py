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


def write_for_triton(folder: Path, tensors: Tensors) -> None:
    (folder / "1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "1" / "model.py")
    shutil.copy(Path(__file__).with_name("planted.py"), folder / "1")
    lines = ['backend: "python"', "max_batch_size: 8", "instance_group { kind: KIND_CPU }"]
    for datatype, dims in tensors.items():
        kind = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
        for side in ["in", "out"]:
            lines.append(f'{side}put {{ name: "{side}_{datatype}" data_type: {kind} dims: {dims} }}')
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

    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(6)]
    *ports, grpc_port = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    settings = {
        "host": "127.0.0.1",
        "http_port": ports[3],
        "metrics_port": ports[4],
        "grpc_port": grpc_port,
        "parallel_workers": 0,
        "load_models_at_startup": False,
        "debug": False,
    }
    (work / "mlserver" / "settings.json").write_text(json.dumps(settings))
    print(*ports)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
