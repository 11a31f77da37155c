#!/usr/bin/env bash
# Installs Triton and MLServer, starts both on 127.0.0.1, runs a command, and stops them again.
#
#     scripts/servers/with-servers.sh COMMAND...
#
# The command gets TRITON_ and MLSERVER_ URL, METRICS and PID; TRITON_FIXED_URL, a Triton that
# cannot load or unload; and PERF_ANALYZER. Needs Python 3.11 with its shared library, on x86-64.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
tools=${SERVER_TOOLS:-$here/../../target/servers}
mkdir -p "$tools" && tools=$(cd "$tools" && pwd)
packages=$tools/triton/lib/python3.11/site-packages
triton=$packages/pytriton/tritonserver

if [ ! -e "$tools/installed" ]; then
    python3.11 -m venv "$tools/mlserver"
    "$tools/mlserver/bin/pip" install --quiet --no-compile mlserver==1.7.1
    python3.11 -m venv "$tools/triton"
    "$tools/triton/bin/pip" install --quiet 'numpy<2'
    "$tools/triton/bin/pip" install --quiet --no-compile --no-deps nvidia-pytriton==0.7.0 tritonclient==2.51.0
    touch "$tools/installed"
fi
cp -u "$triton/python_backend_stubs/3.11/triton_python_backend_stub" "$triton/backends/python/"
mkdir -p "$tools/lib"
ln -sf "$packages"/nvidia_pytriton.libs/libb64-* "$tools/lib/libb64.so.0d"
ln -sf "$packages"/nvidia_pytriton.libs/libcudart-* "$tools/lib/libcudart.so.12"
libraries=$(python3.11 -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')
libraries=$libraries:$packages/nvidia_pytriton.libs:$tools/lib

work=$(mktemp -d)
servers=()
stop() {
    # Each leads a process group, which holds what the planted leak leaves behind too.
    for pid in "${servers[@]}"; do kill -KILL -- "-$pid" 2>/dev/null || true; done
    rm -rf "$work" /dev/shm/"stressctl_$$_"*
}
trap stop EXIT
start() {
    PLANTED_STATE=$work/$1.state PYTHONPATH=$here PYTHONDONTWRITEBYTECODE=1 setsid "${@:2}" >"$work/$1.log" 2>&1 &
    servers+=($!)
    disown
}
start_triton() {
    start "$1" env PATH="$tools/triton/bin:$PATH" LD_LIBRARY_PATH="$libraries" "$triton/bin/tritonserver" \
        --model-repository "$work/$1" --backend-directory "$triton/backends" --allow-grpc=false \
        --disable-auto-complete-config \
        --backend-config="python,shm-region-prefix-name=stressctl_$$_$1" \
        --http-address 127.0.0.1 --http-port "$2" "${@:3}"
}
wait_for() {
    for _ in $(seq 600); do
        curl --silent --fail --noproxy '*' --output /dev/null "$2/v2/health/live" && return
        sleep 0.2
    done
    cat "$work/$1.log" >&2
    echo "$1 did not start" >&2
    return 1
}

read -r triton_port triton_metrics fixed_port mlserver_port mlserver_metrics < <(python3.11 "$here/repositories.py" "$work")
start_triton triton "$triton_port" --model-control-mode=explicit --metrics-address 127.0.0.1 --metrics-port "$triton_metrics"
start_triton fixed "$fixed_port" --allow-metrics=false
start mlserver env --chdir "$work" "$tools/mlserver/bin/mlserver" start "$work/mlserver"

export TRITON_URL=http://127.0.0.1:$triton_port TRITON_PID=${servers[0]}
export TRITON_METRICS=http://127.0.0.1:$triton_metrics/metrics
export TRITON_FIXED_URL=http://127.0.0.1:$fixed_port
export MLSERVER_URL=http://127.0.0.1:$mlserver_port MLSERVER_PID=${servers[2]}
export MLSERVER_METRICS=http://127.0.0.1:$mlserver_metrics/metrics
export PERF_ANALYZER=$work/perf_analyzer
printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$libraries" "$tools/triton/bin/perf_analyzer" >"$PERF_ANALYZER"
chmod +x "$PERF_ANALYZER"
wait_for triton "$TRITON_URL"
wait_for fixed "$TRITON_FIXED_URL"
wait_for mlserver "$MLSERVER_URL"
"$@"
