# Alerts for runs of stressctl --prometheus. A run's series end when it exits, a moment after its
# verdict, so the rules about findings look back a quarter of an hour.
groups:
  - name: stressctl
    rules:
      - alert: StressctlWorkerFailure
        expr: count by (job, instance, worker, kind) (max_over_time(stressctl_findings{severity="failure", worker!=""}[15m]))
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.kind }} on {{ $labels.worker }}"
          description: The run's bad-gpus.csv names the cards, and says what to do.

      - alert: StressctlWorkerWarning
        expr: count by (job, instance, worker, kind) (max_over_time(stressctl_findings{severity="warning", worker!=""}[15m]))
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.kind }} on {{ $labels.worker }}"
          description: The run's bad-gpus.csv names the cards, and says what to do.

      - alert: StressctlRunFailed
        expr: max by (job, instance) (last_over_time(stressctl_run_state{state="fail"}[15m])) == 1
        labels:
          severity: critical
        annotations:
          summary: The run at {{ $labels.instance }} failed

      - alert: StressctlControllerBound
        expr: count by (job, instance) (max_over_time(stressctl_findings{kind="controller-bound"}[15m]))
        labels:
          severity: warning
        annotations:
          summary: The controller at {{ $labels.instance }} limits the load, so its figures understate the fleet

      - alert: StressctlRunStalled
        expr: |
          sum by (job, instance) (increase(stressctl_actions_total{outcome="succeeded"}[5m])) == 0
            and on (job, instance) stressctl_run_state{state="running"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No action of the run at {{ $labels.instance }} succeeds

      - alert: StressctlRunVanished
        expr: |
          max by (job, instance) (last_over_time(stressctl_run_state{state="running"}[15m])) == 1
            and on (job, instance) up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The run at {{ $labels.instance }} went away with no verdict
