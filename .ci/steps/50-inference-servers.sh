# The library builds no HTTP or gRPC code unless asked, and real servers have their faults found.
cargo clippy --locked --package stress-controller -- -D warnings
dependencies=$(cargo tree --locked --package stress-controller --edges normal)
if grep -E 'hyper|rustls|\bh2\b' <<<"$dependencies"; then exit 1; fi
dependencies=$(cargo tree --locked --package stress-controller --edges normal --features http)
if grep -w h2 <<<"$dependencies"; then exit 1; fi
cargo clippy --locked --package stress-controller --features http -- -D warnings

{ command -v curl && command -v openssl; } >/dev/null || { apt-get update -qq && apt-get install -qq -y curl openssl; }
# With the whole workspace's features, so that the first step's build is reused.
tests=(cargo test --locked --workspace --test cli)
"${tests[@]}" --no-run
scripts/servers/with-servers.sh "${tests[@]}" real_servers -- --ignored --test-threads 1
