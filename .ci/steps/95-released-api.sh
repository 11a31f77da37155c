# The libraries' released API is still there. Last, since its tool takes longest to install.
release=e5a89c3
target=$(realpath "${CARGO_TARGET_DIR:-target}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
crates=(stress_controller clockwork_proto worker_sim)

# The tool would build the dependencies afresh for each crate and version. This reuses clippy's.
describe() {
    RUSTDOCFLAGS='-Z unstable-options --output-format json --document-private-items --document-hidden-items --cap-lints allow' \
        RUSTC_BOOTSTRAP=$(IFS=,; echo "${crates[*]}") \
        cargo doc --quiet --no-deps --lib --all-features --target-dir "$target" "${@:2}"
    for crate in "${crates[@]}"; do mv "$target/doc/$crate.json" "$scratch/$1-$crate.json"; done
}
only=(--package stress-controller --package clockwork-proto --package worker-sim)
describe now --locked "${only[@]}"
git archive --prefix source/ "$release" | tar --extract --touch --directory "$scratch"
cp Cargo.lock "$scratch/source"
describe then --manifest-path "$scratch/source/Cargo.toml" "${only[@]}"

tool=$(scripts/install-semver-checks.sh)
for crate in "${crates[@]}"; do
    # As a minor release, so that a break fails whatever the version numbers say.
    "$tool" semver-checks --release-type minor \
        --baseline-rustdoc "$scratch/then-$crate.json" --current-rustdoc "$scratch/now-$crate.json"
done
