# A real API server accepts the manifests.
# With the whole workspace's features, so that the first step's build is reused.
cargo test --locked --workspace --test cli --no-run
scripts/check-manifests.sh "${CARGO_TARGET_DIR:-target}/debug/stressctl"
