# For promtool test rules: each alert fires for the run that it is about, and none for a sound one.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{instance="sound"}', values: "1x8 0x30" }
      - { series: 'stressctl_run_state{instance="sound", state="running"}', values: "1x7 0 stale" }
      - { series: 'stressctl_run_state{instance="sound", state="fail"}', values: "0x8 stale" }
      - { series: 'stressctl_actions_total{instance="sound", outcome="succeeded"}', values: "0+100x8 stale" }

      - { series: 'stressctl_run_state{instance="sick", state="fail"}', values: "0x7 1 stale" }
      - { series: 'stressctl_findings{instance="sick", kind="xid", severity="failure", worker="a", gpu="1"}', values: "_x8 1 stale" }
      - { series: 'stressctl_findings{instance="sick", kind="slow-gpu", severity="warning", worker="b", gpu="0"}', values: "_x8 1 stale" }
      - { series: 'stressctl_findings{instance="sick", kind="controller-bound", severity="warning"}', values: "_x8 1 stale" }

      - { series: 'stressctl_run_state{instance="stalled", state="running"}', values: "1x14 stale" }
      - { series: 'stressctl_actions_total{instance="stalled", outcome="succeeded"}', values: "500x14 stale" }

      - { series: 'up{instance="killed"}', values: "1x8 0x30" }
      - { series: 'stressctl_run_state{instance="killed", state="running"}', values: "1x8 stale" }
    promql_expr_test:
      - expr: count by (alertname, instance, worker) (ALERTS{alertstate="firing"})
        eval_time: 13m
        exp_samples:
          - { labels: '{alertname="StressctlWorkerFailure", instance="sick", worker="a"}', value: 1 }
          - { labels: '{alertname="StressctlWorkerWarning", instance="sick", worker="b"}', value: 1 }
          - { labels: '{alertname="StressctlRunFailed", instance="sick"}', value: 1 }
          - { labels: '{alertname="StressctlControllerBound", instance="sick"}', value: 1 }
          - { labels: '{alertname="StressctlRunStalled", instance="stalled"}', value: 1 }
          - { labels: '{alertname="StressctlRunVanished", instance="killed"}', value: 1 }
      - expr: ALERTS
        eval_time: 30m
        exp_samples: []
