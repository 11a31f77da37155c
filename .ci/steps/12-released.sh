# The workers' own programs still take what was released. The first step has tested stressctl.
# With the whole workspace's features, so that the first step's build is reused.
cargo test --locked --workspace --no-run --quiet
cargo test --locked --workspace --test released -- --ignored
