#!/usr/bin/env bash
# Runs a command beside four machines that ssh can reach: scripts/with-sshd.sh COMMAND...
#
# Needs root on Debian or Ubuntu, and installs sshd if it is missing. The machines see neither this
# repository nor /tmp. gpu3 takes one login at a time, inner lies behind gpu1, and gpu4 is dead.
set -euo pipefail
needs=ssh
source "$(dirname "$0")/cluster/nodes.sh"

add_fleet
echo "192.0.2.14 gpu4" >>"$state/hosts"
add_node inner
on gpu1 ip link add back type veth peer name eth0 netns "${holders[inner]}"
on gpu1 sh -c 'ip address add 198.51.100.1/24 dev back && ip link set back up'
on inner sh -c 'ip address add 198.51.100.2/24 dev eth0 && ip link set eth0 up'

ssh-keygen -q -t ed25519 -N '' -f "$state/user_key"
ssh-keygen -q -t ed25519 -N '' -f "$state/host_key"
echo "* $(cat "$state/host_key.pub")" >"$state/known_hosts"
cat >"$state/ssh_config" <<CONF
Host inner
    HostName 198.51.100.2
    ProxyJump gpu1
Host *
    IdentityFile $state/user_key
    IdentitiesOnly yes
    UserKnownHostsFile $state/known_hosts
CONF
mount --bind "$state/ssh_config" /etc/ssh/ssh_config

for node in gpu1 gpu2 gpu3 inner; do
    cp "$state/host_key" "$state/user_key.pub" "$TEST_NODES/$node"
    cat >"$TEST_NODES/$node/sshd_config" <<CONF
HostKey /mnt/host_key
AuthorizedKeysFile /mnt/user_key.pub
StrictModes no
PasswordAuthentication no
PidFile none
MaxStartups $([ $node = gpu3 ] && echo 1 || echo 10)
SetEnv HOME=/mnt ${driver_settings[*]}
CONF
    for hidden in "$repository" /tmp /run; do on $node mount -t tmpfs none "$hidden"; done
    on $node mkdir /run/sshd
    on $node "$(command -v sshd)" -f /mnt/sshd_config -E /mnt/sshd.log
done

for _ in $(seq 100); do
    if ssh inner true && ssh gpu2 true && ssh gpu3 true; then
        # No exec: as process 1, this shell must stay to reap orphans.
        "$@"
        exit
    fi
    sleep 0.2
done
echo "sshd did not start" >&2
tail -n 20 "$TEST_NODES"/*/sshd.log >&2
exit 1
