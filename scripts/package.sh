#!/usr/bin/env bash
# Makes a tarball, a .deb and a wheel of the portable build, with their checksums, and prints their
# folder. Needs what build-portable.sh does, and dpkg-deb.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v dpkg-deb >/dev/null || { echo "$0 needs dpkg-deb, from dpkg" >&2 && exit 1; }
program=$(scripts/build-portable.sh)
target=$(realpath "${CARGO_TARGET_DIR:-target}")
version=$("$program" --version | cut -d ' ' -f 2)
machine=$(uname -m)
summary="Burns GPUs in, and stress-tests the workers that serve models on them"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
out=$target/packages
rm -rf "$out" && mkdir -p "$out"
umask 022

# All three hold this tree.
name=stressctl-$version-linux-$machine
tree=$scratch/$name
install -D --strip "$program" "$tree/bin/stressctl"
install -D -m 644 -t "$tree/share/doc/stressctl" README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT
cp -r docs "$tree/share/doc/stressctl"
"$program" man-pages "$tree/share/man/man1"
gzip -9n "$tree"/share/man/man1/*
complete_for() { "$program" completions "$1" | install -D -m 644 /dev/stdin "$tree/share/$2"; }
complete_for bash bash-completion/completions/stressctl
complete_for zsh zsh/vendor-completions/_stressctl
complete_for fish fish/vendor_completions.d/stressctl.fish

tar --create --gzip --owner 0 --group 0 --file "$out/$name.tar.gz" --directory "$scratch" "$name"

mkdir -p "$scratch/deb/DEBIAN"
cp -r "$tree" "$scratch/deb/usr"
cat >"$scratch/deb/DEBIAN/control" <<END
Package: stressctl
Version: $version
Architecture: $(sed 's/x86_64/amd64/; s/aarch64/arm64/' <<<"$machine")
Maintainer: The stressctl project
Section: admin
Priority: optional
Depends: libc6 (>= 2.17)
Installed-Size: $(du -sk "$tree" | cut -f 1)
Description: $summary
END
# Older releases of Debian cannot read zstd, which some builders default to.
dpkg-deb --root-owner-group -Zxz --build "$scratch/deb" "$out" >&2

wheel=$scratch/wheel/stressctl-$version
mkdir -p "$wheel.dist-info" "$wheel.data/data"
cp -r "$tree/bin" "$wheel.data/scripts"
cp -r "$tree/share" "$wheel.data/data"
cat >"$wheel.dist-info/METADATA" <<END
Metadata-Version: 2.4
Name: stressctl
Version: $version
Summary: $summary
License-Expression: MIT OR Apache-2.0
END
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-manylinux2014_%s\n' "$machine" \
    >"$wheel.dist-info/WHEEL"
tools=$target/wheel-tools
[ -x "$tools/bin/wheel" ] || { python3 -m venv "$tools" && "$tools/bin/pip" install --quiet wheel; } >&2
"$tools/bin/wheel" pack --dest-dir "$out" "$scratch/wheel" >&2

(cd "$out" && sha256sum stressctl* >SHA256SUMS)
echo "$out"
