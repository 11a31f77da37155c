# Trials and checks on a real Slurm. One at a time, since each ends by finding the whole queue empty.
# Built first, since the cluster's namespace has no network; with the whole workspace's features,
# so that the first step's build is reused.
cargo test --locked --workspace --test cli --no-run
scripts/with-slurm.sh cargo test --frozen --workspace --test cli real_slurm -- --ignored --test-threads=1
