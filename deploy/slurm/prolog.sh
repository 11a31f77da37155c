#!/bin/sh
# A Slurm prolog for GPU nodes. It reads the cards' health, and starts no GPU work. If one is bad it
# drains the node with the reason, and fails, so that Slurm keeps the job off it.
#
# /etc/default/stressctl may set STRESSCTL, the program's path, and STRESSCTL_FLAGS, such as
# "--expect-gpus 8". Exit status: 0 healthy, 1 drained, 2 bad and could not be drained.

# Slurm gives its scripts no PATH.
export PATH="/usr/local/bin:/usr/bin:/bin${PATH:+:$PATH}"
if [ -r /etc/default/stressctl ]; then . /etc/default/stressctl; fi
# The whole node is judged, whichever cards the job has.
unset CUDA_VISIBLE_DEVICES

check() {
    report=$(timeout -k 5 60 "${STRESSCTL:-stressctl}" check --level passive "$@" 2>&1)
    status=$?
}
# shellcheck disable=SC2086 # The flags are several words.
check $STRESSCTL_FLAGS
if [ $status = 2 ]; then
    # A mistake in the flags says nothing of the node, so it is judged without them.
    printf 'STRESSCTL_FLAGS is ignored: %s\n' "$report" | head -n 1 | logger -s -t stressctl -p user.err
    check
fi
[ $status = 0 ] && exit 0

# The first failure's kind and first sentence, whose lines are joined, or else the last thing said.
reason=$(printf '%s\n' "$report" | awk '
    has_place && /^    / { sub(/^ */, ""); last = last " " $0; next }
    has_place { exit }
    kind { sub(/^ *([^ ]+:? GPU|[^ ]+:)/, /^ *[^ ]+ GPU/ ? "GPU" : ""); sub(/^ /, ""); last = kind ": " $0; has_place = 1; next }
    /^FAILURE / { kind = $2; sub(/:$/, "", kind) }
    NF { last = $0 }
    END { print substr(last, 1, 200) }' | tr -d '"')
scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN \
    Reason="stressctl: ${reason:-the check ended with status $status}" || exit 2
exit 1
