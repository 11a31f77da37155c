# Test machines, each in network, host name and mount namespaces of its own. Source this first in a
# script that takes a COMMAND: it runs that script again where nothing can reach it, nothing leads
# out, and nothing outlives it.
#
# This machine is 192.0.2.1, and gpu1 to gpu3 are 192.0.2.11 to 192.0.2.13. A node's /mnt is
# $TEST_NODES/NAME, which holds its stand-in for NVML and that one's faults.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
if [ "${1:-}" != --inside ]; then
    [ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
    "$repository/scripts/cluster/install.sh" "$needs"
    state=$(mktemp -d "/tmp/$needs.XXXXXX")
    trap 'rm -rf "$state"' EXIT
    unshare --net --pid --fork --kill-child --mount-proc "$0" --inside "$state" "$@"
    exit
fi
state=$2
shift 2
chmod 755 "$state"
ip link set lo up

export TEST_NODES=$state/nodes
# With a root of their own, the nodes do not take on this machine's being a container.
driver_settings=(LD_LIBRARY_PATH=/mnt WORKER_CUDA_ROOT=/mnt STAND_IN_FAULTS=/mnt STAND_IN_GPUS=2)
declare -A holders

# on NODE COMMAND...
on() { nsenter --target "${holders[$1]}" --net --uts --mount "${@:2}"; }

# add_node NAME: with no network yet.
add_node() {
    mkdir -p "$TEST_NODES/$1"
    cp "$state/libnvidia-ml.so.1" "$TEST_NODES/$1"
    for gpu in 0 1; do printf 'GPU-%s-%s' "$1" $gpu >"$TEST_NODES/$1/gpu$gpu.uuid"; done
    unshare --net --uts --mount sleep infinity &
    holders[$1]=$!
    echo $! >"$TEST_NODES/$1/holder"
    until [ "$(cat "/proc/$!/comm")" = sleep ]; do sleep 0.02; done
    on "$1" hostname "$1"
    on "$1" mount --bind "$TEST_NODES/$1" /mnt
    on "$1" ip link set lo up
}

add_fleet() {
    c++ -std=c++17 -shared -fPIC -o "$state/libnvidia-ml.so.1" "$repository/worker-cuda/stand-in/nvml.cpp"
    printf '127.0.0.1 localhost %s\n' "$(hostname -s)" >"$state/hosts"
    mount --bind "$state/hosts" /etc/hosts
    ip link add switch type bridge
    ip address add 192.0.2.1/24 dev switch
    ip link set switch up
    for number in 1 2 3; do
        add_node "gpu$number"
        ip link add "port$number" type veth peer name eth0 netns "${holders[gpu$number]}"
        ip link set "port$number" master switch up
        on "gpu$number" ip address add "192.0.2.1$number/24" dev eth0
        on "gpu$number" ip link set eth0 up
        echo "192.0.2.1$number gpu$number fleet" >>"$state/hosts"
    done
}
