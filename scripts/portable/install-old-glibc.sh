#!/usr/bin/env bash
# Unpacks CentOS 7's glibc 2.17 with micromamba, and prints the root of the system that it makes.
# It does nothing the second time, and a second copy waits for the first.
set -euo pipefail
tools=$(cd "$(dirname "$0")/../.." && pwd)/target/old-glibc
mkdir -p "$tools"
exec 9>"$tools/lock"
flock 9

if [ ! -e "$tools/installed" ]; then
    rm -rf "$tools/prefix"
    micromamba create --quiet --yes --prefix "$tools/prefix" --channel conda-forge \
        sysroot_linux-64=2.17 >&2
    touch "$tools/installed"
fi
echo "$tools/prefix/x86_64-conda-linux-gnu/sysroot"
