#!/usr/bin/env bash
# Runs a command beside a Slurm cluster: scripts/with-slurm.sh COMMAND...
#
# Needs root on Debian or Ubuntu, and installs Slurm if it is missing. This machine is the partition
# `main`, and gpu1 to gpu3 are `fleet`. A node runs the prolog and the epilog of deploy/slurm once a
# test has put `stressctl` in its folder, unless `no-prolog` or `no-epilog` is there too.
set -euo pipefail
needs=slurm
source "$(dirname "$0")/cluster/nodes.sh"

node=$(hostname -s)
add_fleet
mkdir "$state/controller"
for script in prolog epilog; do
    cat >"$state/$script" <<SCRIPT
#!/bin/sh
[ -e "$TEST_NODES/\$SLURMD_NODENAME/stressctl" ] && [ ! -e /mnt/no-$script ] || exit 0
exec env STRESSCTL=/mnt/stressctl ${driver_settings[*]} "$repository/deploy/slurm/$script.sh"
SCRIPT
    chmod +x "$state/$script"
done
for gpu in 0 1 2 3; do mknod "$state/gpu$gpu" c 1 3; done
echo "NodeName=$node Name=gpu Type=standin File=$state/gpu[0-3]" >"$state/gres.conf"
echo "NodeName=gpu[1-3] Name=gpu File=$state/gpu[0-1]" >>"$state/gres.conf"

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=stressctl-test
SlurmctldHost=$node(192.0.2.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/spool-%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd-%n.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd-%n.log
Prolog=$state/prolog
Epilog=$state/epilog
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=$node NodeAddr=192.0.2.1 CPUs=64 RealMemory=64000 Gres=gpu:standin:4 Features=fast
NodeName=gpu[1-3] CPUs=2 RealMemory=1000 Gres=gpu:2
# These never come up. They give node lists something to choose from.
NodeName=absent[1-2] NodeAddr=127.0.0.3,127.0.0.4 CPUs=64 RealMemory=64000 State=DOWN
PartitionName=main Nodes=$node,absent[1-2] Default=YES
PartitionName=fleet Nodes=gpu[1-3]
PartitionName=closed Nodes=ALL State=DOWN
CONF

(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munged.pid" --log-file="$state/munged.log" --seed-file="$state/munged.seed"
slurmctld
slurmd -N "$node"
for name in gpu1 gpu2 gpu3; do on $name slurmd -N $name; done
# Jobs inherit these.
export "${driver_settings[@]}" XDG_CACHE_HOME=/mnt/.cache

for _ in $(seq 300); do
    if [ "$(sinfo --noheader --partition=main,fleet --Node --format=%t | grep -cx idle)" = 4 ]; then
        # No exec: as process 1, this shell must stay to reap orphans.
        "$@"
        exit
    fi
    sleep 0.2
done
echo "Slurm did not start" >&2
tail -n 20 "$state"/*.log >&2
exit 1
