# The libraries' released API is still there. Last, since its tool takes longest to install.
release=e5a89c3
target=$(realpath "${CARGO_TARGET_DIR:-target}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
crates=(stress_controller clockwork_proto worker_sim)

# JSON output is unstable. Allowed for rustdoc alone, since build scripts would otherwise run again.
cat >"$scratch/rustdoc" <<'END'
#!/bin/sh
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Z unstable-options --output-format json \
    --document-hidden-items --cap-lints allow
END
chmod +x "$scratch/rustdoc"
# The tool would build the dependencies afresh for each crate and version.
describe() {
    RUSTDOC=$scratch/rustdoc cargo doc --quiet --no-deps --lib --all-features \
        --document-private-items --target-dir "$target" "${@:2}"
    for crate in "${crates[@]}"; do mv "$target/doc/$crate.json" "$scratch/$1-$crate.json"; done
}
describe now --locked --workspace
git archive --prefix source/ "$release" | tar --extract --touch --directory "$scratch"
describe then --locked --manifest-path "$scratch/source/Cargo.toml" \
    --package stress-controller --package clockwork-proto --package worker-sim

tool=$(scripts/install-semver-checks.sh)
for crate in "${crates[@]}"; do
    # As a minor release, so that a break fails whatever the version numbers say.
    "$tool" semver-checks --release-type minor \
        --baseline-rustdoc "$scratch/then-$crate.json" --current-rustdoc "$scratch/now-$crate.json"
done
