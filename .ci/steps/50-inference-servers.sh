# The library builds no HTTP code unless asked, and real Triton and MLServer have their faults found.
cargo clippy --locked --package stress-controller -- -D warnings
dependencies=$(cargo tree --locked --package stress-controller --edges normal)
if grep -E 'hyper|rustls' <<<"$dependencies"; then exit 1; fi

command -v curl >/dev/null || { apt-get update -qq && apt-get install -qq -y curl; }
# With the whole workspace's features, so that the first step's build is reused.
tests=(cargo test --locked --workspace --test cli)
"${tests[@]}" --no-run
scripts/servers/with-servers.sh "${tests[@]}" real_servers -- --ignored --test-threads 1
