#!/usr/bin/env python3
"""Compiles worker-cuda's kernels to the PTX that it embeds. Needs no GPU.

    pip install nvidia-cuda-nvrtc-cu12==12.1.105
    scripts/cuda/build_ptx.py [--check]

A later NVRTC would write PTX that older drivers refuse.
"""

import argparse
import ctypes
import importlib.metadata
import sys
from pathlib import Path

PACKAGE, VERSION = "nvidia-cuda-nvrtc-cu12", "12.1.105"
KERNELS = Path(__file__).resolve().parents[2] / "worker-cuda" / "kernels"
# Only the source's own fmaf calls fuse, so that no card's compiler rounds differently.
OPTIONS = ["--std=c++17", "--fmad=false", f"--include-path={KERNELS}"]
# No one target uses every function of the headers.
OPTIONS += ["--diag-suppress=177"]
# Each PTX file's source, and the oldest architecture that runs it.
TARGETS = {
    "kernels.ptx": ("kernels.cu", "50"),
    "patterns.ptx": ("patterns.cu", "50"),
    "scalar.ptx": ("arithmetic.cu", "50"),
    "functions.ptx": ("functions.cu", "50"),
    "on_chip.ptx": ("on_chip.cu", "50"),
    "mma_turing.ptx": ("arithmetic.cu", "75"),
    "mma.ptx": ("arithmetic.cu", "80"),
    "mma_fp8.ptx": ("arithmetic.cu", "89"),
    "wgmma.ptx": ("arithmetic.cu", "90a"),
}


def load_nvrtc() -> ctypes.CDLL:
    try:
        package = importlib.metadata.distribution(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        package = None
    if package is None or package.version != VERSION:
        sys.exit(f"error: first run: pip install {PACKAGE}=={VERSION}")
    folder = Path(str(package.locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.1"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_to_ptx(name: str, architecture: str) -> bytes:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()

    def text(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value

    source = (KERNELS / name).read_bytes()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name.encode(), 0, None, None):
        sys.exit("error: NVRTC could not create a program")
    flags = [flag.encode() for flag in (f"--gpu-architecture=compute_{architecture}", *OPTIONS)]
    failed = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    sys.stderr.write(text("ProgramLog").decode())
    if failed:
        sys.exit(f"error: {name} does not compile")
    return text("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="fail if the PTX is out of date")
    check = parser.parse_args().check
    for name, (source, architecture) in TARGETS.items():
        ptx, target = compile_to_ptx(source, architecture), KERNELS / name
        if name == "mma_fp8.ptx":
            # NVRTC passes the instruction through, but it came with PTX 8.4.
            ptx = ptx.replace(b".version 8.1", b".version 8.4")
        if not check:
            target.write_bytes(ptx)
        elif target.read_bytes() != ptx:
            sys.exit(f"error: {target} is out of date; run scripts/cuda/build_ptx.py")


if __name__ == "__main__":
    main()
