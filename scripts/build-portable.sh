#!/usr/bin/env bash
# Builds a stressctl that runs on glibc 2.17 or later, and prints where it is. Needs objdump, and
# Python 3 with venv.
set -euo pipefail
cd "$(dirname "$0")/.."
# The oldest that Rust's standard library supports. Not musl, since NVIDIA's driver needs glibc.
glibc=2.17
command -v objdump >/dev/null || { echo "$0 needs objdump, from binutils" >&2 && exit 1; }

tools=$(scripts/portable/install-zig.sh)
machine=$(rustc --print host-tuple)
target=${CARGO_TARGET_DIR:-target}
PATH=$tools:$PATH cargo-zigbuild zigbuild --locked --release --bin stressctl \
    --target "$machine.$glibc" --target-dir "$target" >&2

program=$(realpath "$target/$machine/release/stressctl")
needed=$(objdump --private-headers "$program" | grep -oP 'GLIBC_\K\S+' | sort -V | tail -n 1)
if ! printf '%s\n' "$needed" "$glibc" | sort -V --check=quiet; then
    echo "$program needs glibc $needed, not $glibc" >&2
    exit 1
fi
echo "$program"
