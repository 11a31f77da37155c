# What was released still works: the libraries' API, and the command lines of the workers' own
# programs. The first step has tested stressctl's.
release=e5a89c3

# With the whole workspace's features, so that the first step's build is reused.
cargo test --locked --workspace --no-run --quiet
cargo test --locked --workspace --test released -- --ignored

# Each version reads the rustdoc JSON of only a few rustc releases, so raise it with the toolchain.
version=0.51.0
tools=${XDG_CACHE_HOME:-$HOME/.cache}/cargo-semver-checks-$version
# Unoptimised, since building it takes far longer than running it. Its own manifest would optimise
# the dependencies even in a debug build.
[ -x "$tools/bin/cargo-semver-checks" ] ||
    cargo install --quiet --locked --debug --root "$tools" "cargo-semver-checks@$version" \
        --config 'profile.dev.package."*".opt-level=0' --config profile.dev.debug=false \
        --config profile.dev.incremental=false

# As a minor release, so that a break fails whatever the version numbers say.
"$tools/bin/cargo-semver-checks" semver-checks --baseline-rev "$release" --release-type minor \
    --all-features --package stress-controller --package clockwork-proto --package worker-sim
