#!/bin/sh
# Checks the idle nodes of a Slurm partition, drains those that fail, and names the cards that are
# wearing. Run it each night from cron, as a Slurm operator:
#
#     nightly.sh PARTITION FOLDER [FLAGS OF stressctl check]
#
# FOLDER keeps the runs, and the nodes must share it. The exit status is 0 if all is well.
set -eu
partition=$1
cd "$2"
shift 2

nodes=$(sinfo --noheader --responding --Node --partition="$partition" --format='%N %T' |
    awk '$2 == "idle" { print $1 }' | paste -s -d ,)
[ -n "$nodes" ] || { echo "no node is idle"; exit 0; }
run=$(date -u +%Y-%m-%dT%H%M%S)
status=0
stressctl check --mode slurm --partition "$partition" --nodes "$nodes" --start-timeout 2m \
    --out "$run" "$@" || status=$?
[ -f "$run/bad-gpus.csv" ] || exit $status

# A node that never came has most likely been given a job meanwhile.
awk -F , '$3 == "fail" && $4 !~ /missing-worker/ && !seen[$1]++ { print $1, $4 }' "$run/bad-gpus.csv" |
    while read -r node kinds; do
        scontrol update NodeName="$node" State=DRAIN Reason="stressctl: $kinds, in $PWD/$run"
    done
stressctl history .
exit $status
