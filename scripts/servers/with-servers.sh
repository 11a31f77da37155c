#!/usr/bin/env bash
# Installs Triton, MLServer and KServe, starts them on 127.0.0.1, runs a command, and stops them.
#
#     scripts/servers/with-servers.sh COMMAND...
#
# The command gets TRITON_, MLSERVER_ and KSERVE_ URL and GRPC; for the first two also METRICS and
# PID; TRITON_MODELS, its repository; TRITON_FIXED_ URL, GRPC and CERTIFICATE, of a Triton that
# cannot load or unload, has TLS, and retires a gRPC connection every second as gateways do; and
# PERF_ANALYZER. Needs openssl, and Python 3.11 with its shared library, on x86-64.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
tools=$("$here/install.sh")
packages=$tools/triton/lib/python3.11/site-packages
triton=$packages/pytriton/tritonserver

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
        --model-repository "$work/$1" --backend-directory "$triton/backends" \
        --disable-auto-complete-config \
        --backend-config="python,shm-region-prefix-name=stressctl_$$_$1" \
        --http-address 127.0.0.1 --http-port "$2" --grpc-address 127.0.0.1 --grpc-port "$3" "${@:4}"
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

read -r mlserver_port mlserver_grpc mlserver_metrics triton_port triton_grpc triton_metrics \
    fixed_port fixed_grpc kserve_port kserve_grpc < <(python3.11 "$here/repositories.py" "$work")
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=127.0.0.1 \
    -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
    -keyout "$work/key.pem" -out "$work/certificate.pem" 2>"$work/openssl.log"
start_triton triton "$triton_port" "$triton_grpc" --model-control-mode=explicit \
    --metrics-address 127.0.0.1 --metrics-port "$triton_metrics" \
    --cache-directory "$triton/caches" --cache-config local,size=16777216
start_triton fixed "$fixed_port" "$fixed_grpc" --allow-metrics=false --grpc-use-ssl=true \
    --grpc-max-connection-age 1000 \
    --grpc-server-cert "$work/certificate.pem" --grpc-server-key "$work/key.pem"
start mlserver env --chdir "$work" "$tools/mlserver/bin/mlserver" start "$work/mlserver"
start kserve "$tools/kserve/bin/python" "$here/kserve_server.py" --http_port "$kserve_port" \
    --grpc_port "$kserve_grpc" --enable_latency_logging false

export TRITON_URL=http://127.0.0.1:$triton_port TRITON_PID=${servers[0]}
export TRITON_METRICS=http://127.0.0.1:$triton_metrics/metrics
export TRITON_GRPC=grpc://127.0.0.1:$triton_grpc TRITON_MODELS=$work/triton
export TRITON_FIXED_URL=http://127.0.0.1:$fixed_port TRITON_FIXED_GRPC=grpcs://127.0.0.1:$fixed_grpc
export TRITON_FIXED_CERTIFICATE=$work/certificate.pem
export KSERVE_URL=http://127.0.0.1:$kserve_port KSERVE_GRPC=grpc://127.0.0.1:$kserve_grpc
export MLSERVER_GRPC=grpc://127.0.0.1:$mlserver_grpc
export MLSERVER_URL=http://127.0.0.1:$mlserver_port MLSERVER_PID=${servers[2]}
export MLSERVER_METRICS=http://127.0.0.1:$mlserver_metrics/metrics
export PERF_ANALYZER=$work/perf_analyzer
printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$libraries" "$tools/triton/bin/perf_analyzer" >"$PERF_ANALYZER"
chmod +x "$PERF_ANALYZER"
wait_for triton "$TRITON_URL"
wait_for fixed "$TRITON_FIXED_URL"
wait_for mlserver "$MLSERVER_URL"
wait_for kserve "$KSERVE_URL"
"$@"
