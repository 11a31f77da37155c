#!/usr/bin/env bash
# Unpacks Debian's prometheus and promtool into target/prometheus, and prints the folder that holds
# them. The package is not installed, since that would start a service.
set -euo pipefail
tools=$(cd "$(dirname "$0")/../.." && pwd)/target/prometheus

if [ ! -e "$tools/installed" ]; then
    mkdir -p "$tools" && cd "$tools"
    rm -f prometheus_*.deb
    apt-get download -qq prometheus >&2 || { apt-get update -qq && apt-get download -qq prometheus; } >&2
    dpkg-deb --extract prometheus_*.deb .
    rm prometheus_*.deb
    touch installed
fi
echo "$tools/usr/bin"
