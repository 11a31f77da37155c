#!/usr/bin/env bash
# Has a real Kubernetes API server accept deploy/kubernetes, and stressctl accept its containers'
# arguments: scripts/check-manifests.sh PATH-OF-STRESSCTL
#
# Needs root and micromamba. There is no kubelet, so no container is run.
set -euo pipefail
needs=kubernetes
source "$(dirname "$0")/cluster/nodes.sh"

stressctl=$(realpath "$1")
PATH=$(realpath "${KUBERNETES_TOOLS:-$repository/target/kubernetes}")/bin:$PATH
cd "$state"
ip address add 192.0.2.1/32 dev lo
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
        --namespace=test --warnings-as-errors "$@"
}
until kube get --raw=/readyz >/dev/null 2>&1; do
    [ $SECONDS -lt 180 ] || { tail -n 20 ./*.log >&2; exit 1; }
    sleep 1
done

kube create namespace test
kube label namespace test pod-security.kubernetes.io/{enforce,warn}=restricted
kube create serviceaccount default
kube apply --validate=strict --filename="$repository/deploy/kubernetes"
# The server is one that would have refused a mistake.
if sed s/backoffLimit/backofLimit/ "$repository/deploy/kubernetes/check-job.yaml" |
    kube apply --validate=strict --filename=- 2>refusal || ! grep -q 'unknown field' refusal; then
    echo "a misspelled field was not refused" >&2
    exit 1
fi

openssl rand -hex 32 >secret
for container in daemonset/stressctl-workers:.template.spec.containers \
    job/stressctl-check:.template.spec.containers pod/checked-work:.initContainers; do
    read -ra words <<<"$(kube get "${container%:*}" --output="jsonpath={.spec${container#*:}[0].args[*]}")"
    "$stressctl" "${words[@]//\/secret\/secret/secret}" --help | grep "^Usage: stressctl ${words[0]} "
done
