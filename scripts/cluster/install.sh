#!/usr/bin/env bash
# Installs what the test clusters need, unless it is there: install.sh slurm|ssh|kubernetes...
#
# Needs root on Debian or Ubuntu, and for Kubernetes, micromamba.
set -euo pipefail

# debian PROGRAM PACKAGE...
debian() (
    command -v "$1" >/dev/null && exit
    # The packages would otherwise start their daemons on the host.
    policy=/usr/sbin/policy-rc.d
    if [ ! -e "$policy" ]; then
        trap 'rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -qq -y -o DPkg::Lock::Timeout=600 --no-install-recommends "${@:2}" >/dev/null
)

for part in "$@"; do
    debian ip iproute2
    case $part in
    slurm) debian slurmctld slurm-wlm munge && debian c++ g++ ;;
    ssh) debian sshd openssh-server openssh-client && debian c++ g++ ;;
    kubernetes)
        debian openssl openssl
        tools=${KUBERNETES_TOOLS:-$(dirname "$0")/../../target/kubernetes}
        if [ ! -e "$tools/installed" ]; then
            rm -rf "$tools/conda-meta"
            micromamba create --quiet --yes --prefix "$(realpath -m "$tools")" --channel conda-forge \
                kubernetes-server=1.34 kubernetes-client=1.34 etcd
            touch "$tools/installed"
        fi
        ;;
    *) echo "usage: $0 slurm|ssh|kubernetes..." >&2 && exit 2 ;;
    esac
done
