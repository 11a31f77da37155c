#!/usr/bin/env bash
# Installs llama.cpp, Ollama, nginx and a small model for with-servers.sh, and prints where. It does
# nothing the second time, and a second copy waits for the first. Needs micromamba and Python 3.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
tools=${LLM_TOOLS:-$here/../../target/llm-servers}
mkdir -p "$tools" && tools=$(cd "$tools" && pwd)
exec 9>"$tools/lock"
flock 9

# Apart, since Ollama crashes on finding llama.cpp's libraries beside its own.
for package in 'llama.cpp=9222=cpu*' 'ollama=0.24.0=cpu*' nginx=1.31.1; do
    prefix=$tools/${package%%=*}
    [ -e "$prefix/installed" ] && continue
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$package" >&2
    touch "$prefix/installed"
done
if [ ! -e "$tools/model.gguf" ]; then
    python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install --quiet --no-compile gguf==0.19.0 huggingface_hub >&2
    "$tools/python/bin/python" "$here/to_gguf.py" "$tools/model.partial" >&2
    mv "$tools/model.partial" "$tools/model.gguf"
fi
echo "$tools"
