#!/usr/bin/env bash
# Builds cargo-semver-checks, and prints where it is. It does nothing the second time, and a second
# copy waits for the first.
set -euo pipefail
# Each version reads the rustdoc JSON of only a few rustc releases, so raise it with the toolchain.
version=0.51.0
tools=${XDG_CACHE_HOME:-$HOME/.cache}/cargo-semver-checks-$version
mkdir -p "$tools"
exec 9>"$tools/lock"
flock 9

# Unoptimised, since building it takes far longer than running it. Its own manifest would optimise
# the dependencies even in a debug build.
[ -x "$tools/bin/cargo-semver-checks" ] ||
    cargo install --quiet --locked --debug --root "$tools" "cargo-semver-checks@$version" \
        --config 'profile.dev.package."*".opt-level=0' --config profile.dev.debug=false \
        --config profile.dev.incremental=false
echo "$tools/bin/cargo-semver-checks"
