#!/usr/bin/env bash
# Has a real Kubernetes API server accept deploy/kubernetes, and runs its scripts against that server
# and simulated workers: scripts/check-manifests.sh PATH-OF-STRESSCTL
#
# Needs root and micromamba. There is no kubelet, so no container is run.
set -euo pipefail
needs=kubernetes
source "$(dirname "$0")/cluster/nodes.sh"

stressctl=$(realpath "$1")
PATH=$(realpath "${KUBERNETES_TOOLS:-$repository/target/kubernetes}")/bin:$PATH
cd "$state"
for host in 1 2; do ip address add "192.0.2.$host/32" dev lo; done
token=$(openssl rand -hex 16)
echo "$token,tester,tester,system:masters" >tokens.csv
openssl genrsa -out accounts.key 2048 2>/dev/null
etcd --data-dir=etcd --unsafe-no-fsync >etcd.log 2>&1 &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates \
    --bind-address=127.0.0.1 --advertise-address=192.0.2.1 --service-cluster-ip-range=198.51.100.0/24 \
    --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer=https://test \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    >apiserver.log 2>&1 &
kube() {
    kubectl --kubeconfig=/dev/null --cache-dir=cache --server=https://127.0.0.1:6443 --token="$token" \
        --certificate-authority=certificates/apiserver.crt --tls-server-name=kubernetes \
        --namespace=default --warnings-as-errors "$@"
}
until kube get --raw=/readyz >/dev/null 2>&1; do
    [ $SECONDS -lt 180 ] || { tail -n 20 ./*.log >&2; exit 1; }
    sleep 1
done

until kube get namespace default >/dev/null 2>&1; do sleep 1; done
kube label namespace default pod-security.kubernetes.io/{enforce,warn}=restricted
kube create serviceaccount default
kube apply --validate=strict --filename="$repository/deploy/kubernetes"
# The server is one that would have refused a mistake.
if sed s/backoffLimit/backofLimit/ "$repository/deploy/kubernetes/check-job.yaml" |
    kube apply --validate=strict --filename=- 2>refusal || ! grep -q 'unknown field' refusal; then
    echo "a misspelled field was not refused" >&2
    exit 1
fi

openssl rand -hex 32 >secret
arguments_of() {
    read -ra words <<<"$(kube get "$1" --output="jsonpath={.spec$2[0].args[*]}")"
    words=("${words[@]//\/secret\/secret/$state/secret}")
}
for container in daemonset/stressctl-workers:.template.spec.containers pod/checked-work:.initContainers; do
    arguments_of "${container%:*}" "${container#*:}"
    "$stressctl" "${words[@]}" --help | grep "^Usage: stressctl ${words[0]} "
done

# gpu1 is sound, gpu2 has a bad card, gpu3's pod stays Pending, and gpu4 is at work.
add_pod() {
    kube get pod checked-work --output=json | python3 -c '
import json, sys
pod, (app, node) = json.load(sys.stdin), sys.argv[1:]
pod["metadata"] = {"name": node, "labels": {"app": app}}
pod["spec"]["nodeName"] = node
print(json.dumps(pod))' "$1" "$2" | kube create --filename=-
}
for node in gpu1 gpu2 gpu3 gpu4; do
    echo "{apiVersion: v1, kind: Node, metadata: {name: $node, labels: {nvidia.com/gpu.present: 'true'}}}" |
        sed 's/^/# yaml\n/' | kube create --filename=-
done
add_pod work gpu4
for host in 1 2; do
    add_pod stressctl-worker "gpu$host"
    kube patch pod "gpu$host" --subresource=status --type=merge --patch="{\"status\": {\"podIP\": \"192.0.2.$host\"}}"
    faults=()
    [ $host = 1 ] || faults=(--fault=xid:gpu=1)
    "$stressctl" worker-sim --gpus=8 --listen="192.0.2.$host:12345" --secret-file=secret "${faults[@]}" &
done

# Runs one of the scripts with the arguments and the account that its manifest gives it. It must fail.
must_fail() {
    local account=$1 status=0
    shift
    kubectl --kubeconfig=config config set-cluster test --server=https://127.0.0.1:6443 \
        --certificate-authority="$state/certificates/apiserver.crt" --tls-server-name=kubernetes
    kubectl --kubeconfig=config config set-credentials test --token="$(kube create token "$account")"
    kubectl --kubeconfig=config config set-context test --cluster=test --user=test
    kubectl --kubeconfig=config config use-context test
    HOME=$state KUBECONFIG=$state/config POD_WAIT=0 PATH=$(dirname "$stressctl"):$PATH \
        timeout 120 "$repository/deploy/kubernetes/$1" "${@:2}" >said || status=$?
    cat said
    [ $status = 1 ]
}
mkdir runs
arguments_of cronjob/stressctl-nightly .jobTemplate.spec.template.spec.containers
must_fail stressctl-nightly nightly.sh runs "${words[@]}" --level=passive
tainted=$(kube get nodes --output='jsonpath={range .items[*]}{.metadata.name} {.spec.taints[*].key}{"\n"}{end}')
[ "$(awk '/stressctl.failed/ { printf "%s ", $1 }' <<<"$tainted")" = "gpu2 gpu3 " ]
[ -z "$(kube get nodes --selector=stressctl --output=name)" ]

kube label nodes gpu1 gpu3 stressctl=intake
arguments_of job/stressctl-check .template.spec.containers
must_fail stressctl-check check-nodes.sh "${words[@]/standard/passive}"
grep -x 'bad hosts: gpu3' said
