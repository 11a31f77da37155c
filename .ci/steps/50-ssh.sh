# Trials and checks through a real sshd. One at a time, since each ends by finding the nodes idle.
# Built first, as for Slurm.
cargo test --locked --workspace --test cli --no-run
scripts/with-sshd.sh cargo test --frozen --workspace --test cli real_ssh -- --ignored --test-threads=1
