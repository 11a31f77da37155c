#!/bin/sh
# Builds the stand-in driver into a folder, which then goes on LD_LIBRARY_PATH.
set -eu
out=${1:?usage: build.sh FOLDER}
here=$(dirname "$0")
mkdir -p "$out"

compile() {
    # Fortified longjmp refuses to switch stacks, and only the source's own fmaf calls may fuse.
    "${CXX:-c++}" -std=c++17 -shared -fPIC -pthread -Wall -Wno-unknown-pragmas \
        -U_FORTIFY_SOURCE -ffp-contract=off -fno-strict-aliasing "$@"
}
compile -O2 -march=native -fno-trapping-math -c "$here/kernels.cpp" -o "$out/kernels.o"
compile -O1 "$here/driver.cpp" "$out/kernels.o" -o "$out/libcuda.so.1"
# In a folder of its own, so that a worker has it only with --nccl.
mkdir -p "$out/nccl"
compile -O1 "$here/nccl.cpp" -L"$out" -l:libcuda.so.1 -o "$out/nccl/libnccl.so.2"
compile "$here/nvml.cpp" -o "$out/libnvidia-ml.so.1"
