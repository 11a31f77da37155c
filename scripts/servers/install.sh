#!/usr/bin/env bash
# Installs Triton, MLServer and KServe from PyPI for with-servers.sh, and prints where. It does
# nothing the second time, and a second copy waits for the first.
set -euo pipefail
tools=${SERVER_TOOLS:-$(dirname "$0")/../../target/servers}
mkdir -p "$tools" && tools=$(cd "$tools" && pwd)
exec 9>"$tools/lock"
flock 9

if [ ! -e "$tools/all-installed" ]; then
    # With uv, since pip cannot resolve MLServer's dependencies.
    python3.11 -m venv "$tools/uv"
    "$tools/uv/bin/pip" install --quiet uv
    install() { "$tools/uv/bin/uv" pip install --quiet --python "$tools/$1" "${@:2}"; }
    for server in mlserver triton kserve; do python3.11 -m venv --without-pip "$tools/$server"; done
    install mlserver mlserver==1.7.1
    install triton 'numpy<2'
    install triton --no-deps nvidia-pytriton==0.7.0 tritonclient==2.51.0
    install kserve kserve==0.21.0
    touch "$tools/all-installed"
fi >&2
echo "$tools"
