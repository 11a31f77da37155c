# More seeds than the README's test command runs, and the examples.
SEEDS=30..400 cargo test --workspace --test system seeded::every_seed
cargo build --workspace --examples
for example in policy handle test_a_policy edf; do
    timeout 300 "${CARGO_TARGET_DIR:-target}/debug/examples/$example" | tail -n 2
done
