# The examples in the README and the manual work as they are written, and so do the last release's.
# With the whole workspace's features, so that the first step's build is reused.
cargo test --locked --workspace --no-run --quiet
scripts/run_doc_examples.py "${CARGO_TARGET_DIR:-target}/debug"
