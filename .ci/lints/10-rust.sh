# Formatting, lints and documentation.
cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy

cargo fmt --all --check
cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --all-features --no-deps

# The library builds no HTTP or TLS code unless asked.
cargo clippy --locked --package stress-controller -- -D warnings
dependencies=$(cargo tree --locked --package stress-controller --edges normal)
if grep -E 'hyper|rustls' <<<"$dependencies"; then exit 1; fi
