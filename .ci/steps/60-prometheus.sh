# A real Prometheus scrapes a run, answers the dashboard's queries and fires the alerts.
programs=$(scripts/prometheus/install.sh)
export PATH=$programs:$PATH
promtool check rules monitoring/alerts.yml
promtool test rules scripts/prometheus/alerts-test.yml
# With the whole workspace's features, so that the first step's build is reused.
cargo test --locked --workspace --test cli real_prometheus -- --ignored
