# Each package installs outside the checkout and runs, also on a system that has glibc 2.17 and nothing
# else, and on the captured machines if they are at hand.
{ command -v objdump && command -v c++; } >/dev/null || { apt-get update -qq && apt-get install -qq -y binutils g++; }
packages=$(scripts/package.sh)
old=$(scripts/portable/install-old-glibc.sh)

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
(cd "$packages" && sha256sum --check SHA256SUMS)
mkdir -p "$root"/{dev,proc,tmp,tar,deb/var/lib/dpkg}
tar --extract --strip-components 1 --file "$packages"/*.tar.gz --directory "$root/tar"
dpkg --root "$root/deb" --force-depends --install "$packages"/*.deb
python3 -m venv "$root/tools" && "$root/tools/bin/pip" install --quiet pipx uv
PIPX_HOME=$root/pipx PIPX_BIN_DIR=$root/pipx/bin PIPX_MAN_DIR=$root/pipx/man \
    "$root/tools/bin/pipx" install "$packages"/*.whl
UV_TOOL_DIR=$root/uv/tools UV_TOOL_BIN_DIR=$root/uv/bin "$root/tools/bin/uv" tool install --offline "$packages"/*.whl
for prefix in tar deb/usr pipx uv; do
    (cd "$root/tmp" && timeout 120 "$root/$prefix/bin/stressctl" --duration 1s | grep 'verdict: PASS')
done
zgrep -q -F '\-\-level' "$root/deb/usr/share/man/man1/stressctl-check.1.gz"
bash -n "$root/deb/usr/share/bash-completion/completions/stressctl"

# A trial starts workers from the same file, and their secret takes the C of the TLS library.
touch "$root/dev/null"
cp --archive "$old/lib64" "$root"
timeout 120 unshare --pid --fork --kill-child --mount-proc="$root/proc" \
    sh -c 'mount --bind /dev/null "$1/dev/null" && exec chroot "$@"' - "$root" \
    /tar/bin/stressctl start smoke --trial old --out /tmp/runs

# It can still open NVIDIA's libraries.
captures=(scripts/machines/two-cards.txt)
[ ! -d ../shared/machines ] || captures+=(../shared/machines/q*)
python3 -B scripts/machines/check.py "$root/pipx/bin/stressctl" "${captures[@]}"
