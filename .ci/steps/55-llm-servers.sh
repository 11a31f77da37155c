# llama.cpp and Ollama are driven, also through nginx, churned and left as they were found.
command -v curl >/dev/null || { apt-get update -qq && apt-get install -qq -y curl; }
scripts/llm/install.sh >/dev/null
# With the whole workspace's features, so that the first step's build is reused.
tests=(cargo test --locked --workspace --test cli)
"${tests[@]}" --no-run
scripts/llm/with-servers.sh "${tests[@]}" llm_servers::real -- --ignored --test-threads 1
