# The published crates must build from their packages alone.
cargo package --locked --workspace
