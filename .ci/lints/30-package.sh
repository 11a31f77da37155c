# The published crates must compile from their packages alone. cargo would build each with
# dependencies of its own, so they are checked together instead.
target=$(realpath "${CARGO_TARGET_DIR:-target}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
rm -rf "$target/package"
cargo package --quiet --locked --workspace --no-verify --exclude benches --exclude system-tests

cp Cargo.lock "$scratch"
{
    printf '[workspace]\nresolver = "3"\nmembers = ["*/"]\n[patch.crates-io]\n'
    for package in "$target"/package/*.crate; do
        tar --extract --touch --file "$package" --directory "$scratch"
        folder=$(basename "$package" .crate)
        echo "${folder%-*}.path = \"$folder\""
    done
    sed -n '/^\[profile/,$p' Cargo.toml
} >"$scratch/Cargo.toml"
cargo check --workspace --all-features --manifest-path "$scratch/Cargo.toml" --target-dir "$target"
