#!/usr/bin/env bash
# Runs a command beside a one-node Slurm: scripts/with-slurm.sh COMMAND...
#
# Needs root on Debian or Ubuntu, and installs Slurm if it is missing. The cluster has network and
# process namespaces of its own, so nothing can reach it and nothing outlives the command.
set -euo pipefail

install() {
    # The packages would otherwise start their daemons on the host.
    local policy=/usr/sbin/policy-rc.d
    if [ ! -e "$policy" ]; then
        trap "rm -f $policy" EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -qq -y --no-install-recommends slurm-wlm munge iproute2 >/dev/null
}

if [ "${1:-}" != --inside ]; then
    [ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
    for program in slurmctld slurmd sbatch munged ip; do
        command -v "$program" >/dev/null || (install)
    done
    state=$(mktemp -d /tmp/slurm.XXXXXX)
    trap 'rm -rf "$state"' EXIT
    unshare --net --pid --fork --kill-child --mount-proc "$0" --inside "$state" "$@"
    exit
fi
state=$2
shift 2
node=$(hostname -s)

ip link set lo up
# Name lookup fails while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo
# The node's own address, for workers to listen on.
ip address add 192.0.2.1/32 dev lo
printf '127.0.0.1 localhost %s\n' "$node" >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts

chmod 755 "$state"
mkdir "$state/controller" "$state/node"
for gpu in 0 1 2 3; do mknod "$state/gpu$gpu" c 1 3; done
echo "NodeName=$node Name=gpu Type=standin File=$state/gpu[0-3]" >"$state/gres.conf"

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=stressctl-test
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=$node NodeAddr=127.0.0.1 CPUs=64 RealMemory=64000 Gres=gpu:standin:4 Features=fast
# These never come up. They give node lists something to choose from.
NodeName=absent[1-2] NodeAddr=127.0.0.3,127.0.0.4 CPUs=64 RealMemory=64000 State=DOWN
PartitionName=main Nodes=ALL Default=YES
PartitionName=closed Nodes=ALL State=DOWN
CONF

(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munged.pid" --log-file="$state/munged.log" --seed-file="$state/munged.seed"
slurmctld
slurmd -N "$node"

for _ in $(seq 300); do
    if [ "$(sinfo --noheader --partition=main --nodes="$node" --format=%t)" = idle ]; then
        # No exec: as process 1, this shell must stay to reap orphans.
        "$@"
        exit
    fi
    sleep 0.2
done
echo "Slurm did not start" >&2
tail -n 20 "$state"/*.log >&2
exit 1
