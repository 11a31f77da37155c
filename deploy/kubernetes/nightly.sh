#!/bin/sh
# Checks the GPU nodes on which no pod holds a GPU, taints those that fail, and names the cards that
# are wearing: nightly.sh FOLDER [FLAGS OF stressctl check]
#
# FOLDER keeps the runs. GPU_NODES is a selector of the nodes. The exit status is 0 if all is well.
set -eu
here=$(dirname "$(realpath "$0")")
cd "$1"
shift

# Prints the nodes on which a pod other than ours holds a GPU.
busy_nodes() {
    kubectl get pods --all-namespaces --selector='app!=stressctl-worker' \
        --field-selector='status.phase!=Succeeded,status.phase!=Failed' \
        --output='jsonpath={range .items[*]}{.spec.nodeName} {.spec.containers[*].resources.limits.nvidia\.com/gpu}{"\n"}{end}' |
        awk '{ for (i = 2; i <= NF; i++) if ($i > 0) print $1 }'
}
is_busy() { printf '%s\n' "$busy" | grep -q -x -F "$1"; }

all=$(kubectl get nodes --selector="${GPU_NODES:-nvidia.com/gpu.present=true},!stressctl" \
    --field-selector=spec.unschedulable=false --output='jsonpath={.items[*].metadata.name}')
busy=$(busy_nodes)
idle=$(for node in $all; do is_busy "$node" || echo "$node"; done)
[ -n "$idle" ] || { echo "no node is idle"; exit 0; }

# The label brings a worker to a node, and its removal gives the GPUs back.
trap 'kubectl label nodes $idle stressctl-' EXIT
trap 'exit 1' INT TERM
# shellcheck disable=SC2086 # One word for each node.
kubectl label nodes $idle stressctl=intake
run=$(date -u +%Y-%m-%dT%H%M%S)
status=0
"$here/check-nodes.sh" --out="$run" "$@" || status=$?
[ -f "$run/bad-gpus.csv" ] || exit $status

# A node that was given other work meanwhile had no room for the worker, which is no fault.
busy=$(busy_nodes)
for node in $(awk -F , '$3 == "fail" && !seen[$1]++ { print $1 }' "$run/bad-gpus.csv"); do
    is_busy "$node" || kubectl taint nodes --overwrite "$node" stressctl/failed=true:NoSchedule
done
stressctl history .
exit $status
