#!/bin/sh
# Checks each node that has the label stressctl=intake, through its pod of workers.yaml:
#
#     check-nodes.sh [FLAGS OF stressctl check]
#
# Results name each worker after its node. A node whose pod has no address after POD_WAIT seconds
# fails, since a dead card is what keeps a pod Pending.
set -eu
nodes=$(kubectl get nodes --selector=stressctl=intake --output='jsonpath={.items[*].metadata.name}')
[ -n "$nodes" ] || { echo "no node has the label stressctl=intake" >&2; exit 2; }

address_of() {
    printf '%s\n' "$pods" | awk -v node="$1" '$1 == node && $2 { print $2 ~ /:/ ? "[" $2 "]" : $2; exit }'
}
deadline=$(($(date +%s) + ${POD_WAIT:-300}))
while :; do
    pods=$(kubectl get pods --selector=app=stressctl-worker \
        --output='jsonpath={range .items[*]}{.spec.nodeName} {.status.podIP}{"\n"}{end}')
    awaited=$(for node in $nodes; do [ -n "$(address_of "$node")" ] || echo "$node"; done)
    if [ -z "$awaited" ] || [ "$(date +%s)" -ge $deadline ]; then break; fi
    sleep 2
done

for node in $nodes; do
    address=$(address_of "$node")
    if [ -n "$address" ]; then
        set -- "$@" --workers="$node" --route="$node=$address:12345"
    else
        set -- "$@" --workers="$node" --absent="$node=its pod never started, as when the node offers too few GPUs"
    fi
done
exec stressctl check --ignore-worker-errors "$@"
