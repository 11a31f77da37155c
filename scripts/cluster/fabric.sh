#!/usr/bin/env bash
# Gives the test machines a stand-in driver and NCCL, and a second network for NCCL, and then runs a
# command: scripts/with-sshd.sh scripts/cluster/fabric.sh STAND_IN_FOLDER COMMAND...
#
# Every link makes 50 Mb/s, so that the links set the rates and the CPU does not. gpu2's makes
# 10 Mb/s, and gpu3's is cut.
set -euo pipefail
: "${TEST_NODES:?run this under scripts/with-sshd.sh}"
stand_in=$1
shift

ip link add fabric type bridge
ip link set fabric up
number=0
for node in gpu1 gpu2 gpu3 inner; do
    number=$((number + 1))
    folder=$TEST_NODES/$node
    cp -r "$stand_in/libcuda.so.1" "$stand_in/nccl" "$folder"
    for gpu in 0 1; do
        echo $number >"$folder/gpu$gpu.machine"
        printf 'GPU-abababab-abab-abab-abab-abababab%02x%02x' $number $gpu >"$folder/gpu$gpu.uuid"
    done
    holder=$(cat "$folder/holder")
    ip link add "cable$number" type veth peer name ib0 netns "$holder"
    ip link set "cable$number" master fabric up
    nsenter --target "$holder" --net sh -ec "
        ip address add 203.0.113.$number/24 dev ib0
        ip link set ib0 up
        tc qdisc add dev ib0 root tbf rate $([ $node = gpu2 ] && echo 10 || echo 50)mbit burst 16k limit 1m"
done
ip link set cable3 nomaster
"$@"
