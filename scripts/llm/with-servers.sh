#!/usr/bin/env bash
# Starts llama.cpp, Ollama and nginx on 127.0.0.1, runs a command, and stops them.
#
#     scripts/llm/with-servers.sh COMMAND...
#
# The command gets ROUTER_URL and ROUTER_PID, of llama.cpp's router with the models `a`, `b`,
# `embedder` and `damaged`; LLAMA_URL, of llama.cpp alone with `a`; and OLLAMA_URL and OLLAMA_PID,
# with `a` and `b`. Only llama.cpp alone has its model loaded. SMALL_ROUTER_URL is a router with room
# for one model. NGINX_URL is nginx before Ollama, and UNBUFFERED_URL is that without its buffering.
set -euo pipefail
tools=$("$(dirname "$0")/install.sh")
ollama=$tools/ollama/bin/ollama

work=$(mktemp -d)
servers=()
stop() {
    # Each leads a process group, which holds the processes of its models too.
    for pid in "${servers[@]}"; do kill -KILL -- "-$pid" 2>/dev/null || true; done
    rm -rf "$work"
}
trap stop EXIT
start() {
    HOME=$work setsid "${@:2}" >"$work/$1.log" 2>&1 &
    servers+=($!)
    disown
}
wait_for() {
    for _ in $(seq 600); do
        curl --silent --fail --noproxy '*' --output /dev/null "$2" && return
        sleep 0.1
    done
    cat "$work/$1.log" >&2
    echo "$1 did not start" >&2
    return 1
}

read -r router_port llama_port ollama_port small_port nginx_port unbuffered_port < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(6)]
print(*(each.getsockname()[1] for each in sockets))')
head -c 3000000 "$tools/model.gguf" >"$work/damaged.gguf"
cat >"$work/models.ini" <<INI
[a]
model = $tools/model.gguf
[b]
model = $tools/model.gguf
[embedder]
model = $tools/model.gguf
embeddings = true
pooling = mean
[damaged]
model = $work/damaged.gguf
INI
# One thread each, since threads that wait for each other crawl on a busy machine. llama.cpp's cache
# of past prompts would fill for minutes, and look like a leak.
llama=("$tools/llama.cpp/bin/llama-server" --host 127.0.0.1 --offline --threads 1 --ctx-size 1024 --parallel 2
    --cache-ram 0 --metrics)
start router "${llama[@]}" --port "$router_port" --models-preset "$work/models.ini"
start small-router "${llama[@]}" --port "$small_port" --models-preset "$work/models.ini" --models-max 1
start llama "${llama[@]}" --port "$llama_port" --model "$tools/model.gguf" --alias a
export OLLAMA_HOST=127.0.0.1:$ollama_port
start ollama env OLLAMA_NO_CLOUD=1 OLLAMA_MODELS="$work/ollama" OLLAMA_CONTEXT_LENGTH=256 \
    "$ollama" serve
# Under root nginx would otherwise want a group that Debian lacks. It holds tokens back only over
# HTTP/1.0, which is the default of the older versions that distributions ship.
cat >"$work/nginx.conf" <<CONF
daemon off;
master_process off;
user $(id -un) $(id -gn);
pid nginx.pid;
events {}
http {
    access_log off;
    proxy_http_version 1.0;
    $(for kind in client_body proxy fastcgi scgi uwsgi; do echo "${kind}_temp_path $kind;"; done)
    server {
        listen 127.0.0.1:$nginx_port;
        location / { proxy_pass http://$OLLAMA_HOST; }
    }
    server {
        listen 127.0.0.1:$unbuffered_port;
        location / { proxy_pass http://$OLLAMA_HOST; proxy_buffering off; }
    }
}
CONF
start nginx "$tools/nginx/sbin/nginx" -p "$work" -c nginx.conf -e stderr

export ROUTER_URL=http://127.0.0.1:$router_port ROUTER_PID=${servers[0]}
export LLAMA_URL=http://127.0.0.1:$llama_port
export OLLAMA_URL=http://$OLLAMA_HOST OLLAMA_PID=${servers[3]}
export SMALL_ROUTER_URL=http://127.0.0.1:$small_port
export NGINX_URL=http://127.0.0.1:$nginx_port UNBUFFERED_URL=http://127.0.0.1:$unbuffered_port
wait_for small-router "$SMALL_ROUTER_URL/models"
wait_for router "$ROUTER_URL/models"
wait_for llama "$LLAMA_URL/health"
wait_for ollama "$OLLAMA_URL/api/version"
wait_for nginx "$NGINX_URL/api/version"
for name in a b; do
    # Ollama takes models with the same weights for one, so a byte past their end sets these apart.
    { cat "$tools/model.gguf"; printf %s "$name"; } >"$work/$name.gguf"
    printf 'FROM %s\nPARAMETER num_thread 1\n' "$work/$name.gguf" >"$work/Modelfile"
    HOME=$work "$ollama" create "$name" --file "$work/Modelfile" >"$work/create.log" 2>&1 ||
        { cat "$work/create.log" >&2; exit 1; }
    rm "$work/$name.gguf"
done
"$@"
