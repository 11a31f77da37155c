# Our declarations agree with the real nccl.h, and the real library loads.
tools=target/nccl-tools
[ -x "$tools/bin/pip" ] || python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --no-deps nvidia-nccl-cu12==2.32.7
REAL_NCCL=$PWD/$tools NCCL_SOCKET_IFNAME=lo cargo test --locked --workspace --lib driver::nccl -- --ignored

# A check over ssh names a cut link and a slow one. The first step has built the stand-in.
cargo test --locked --workspace --test cli --no-run
stand_in=${CARGO_TARGET_DIR:-target}/tmp/stand-in
[ -e "$stand_in/nccl" ] || worker-cuda/stand-in/build.sh "$stand_in"
scripts/with-sshd.sh scripts/cluster/fabric.sh "$stand_in" \
    cargo test --frozen --workspace --test cli network::over_ssh -- --ignored --show-output
