#!/usr/bin/env bash
# Installs Zig, which compiles and links for any glibc, and its wrapper for cargo, and prints the
# folder that holds them. It does nothing the second time, and a second copy waits for the first.
set -euo pipefail
packages=(ziglang==0.17.1 cargo-zigbuild==0.24.1)
tools=$(cd "$(dirname "$0")/../.." && pwd)/target/portable-tools
mkdir -p "$tools"
exec 9>"$tools/lock"
flock 9

if ! grep -qsxF "${packages[*]}" "$tools/installed"; then
    python3 -m venv "$tools" >&2
    "$tools/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}" >&2
    echo "${packages[*]}" >"$tools/installed"
fi
echo "$tools/bin"
