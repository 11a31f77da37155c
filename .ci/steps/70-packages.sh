# The one file that `--mode ssh` copies runs on a system that has glibc 2.17 and nothing else.
{ command -v objdump && command -v c++; } >/dev/null || { apt-get update -qq && apt-get install -qq -y binutils g++; }
# The script checks which versions the file asks for. `dist` would take three times as long.
program=$(scripts/build-portable.sh release)
old=$(scripts/portable/install-old-glibc.sh)

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
mkdir "$root"/{dev,proc,tmp}
touch "$root/dev/null"
cp --archive "$old/lib64" "$program" "$root"
on_old_glibc() {
    timeout 120 unshare --pid --fork --kill-child --mount-proc="$root/proc" \
        sh -c 'mount --bind /dev/null "$1/dev/null" && exec chroot "$@"' - "$root" "$@"
}

# A trial starts workers from the same file, and their secret takes the C of the TLS library.
on_old_glibc /stressctl start smoke --trial old --out /tmp/runs

# It can still open NVIDIA's libraries.
c++ -std=c++17 -shared -fPIC -o "$root/libnvidia-ml.so.1" worker-cuda/stand-in/nvml.cpp
LD_LIBRARY_PATH=$root timeout 120 "$program" check --level passive
