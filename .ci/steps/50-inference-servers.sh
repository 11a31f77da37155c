# Real Triton, MLServer and KServe have their faults found, and are left as they were.
{ command -v curl && command -v openssl; } >/dev/null || { apt-get update -qq && apt-get install -qq -y curl openssl; }
# With the whole workspace's features, so that the first step's build is reused.
tests=(cargo test --locked --workspace --test cli)
"${tests[@]}" --no-run
scripts/servers/with-servers.sh "${tests[@]}" real_servers -- --ignored --test-threads 1
