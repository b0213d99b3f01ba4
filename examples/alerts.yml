# Prometheus alert rules for a pool. List this file under `rule_files`, and tune the thresholds to your work.
# They assume one scraped dashboard for each pool.
groups:
  - name: admitq
    rules:
      - alert: AdmitqNotScraped
        expr: absent(admitq_redis_up)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No dashboard is being scraped, so none of the other alerts can fire.

      - alert: AdmitqRedisAway
        expr: admitq_redis_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The dashboard cannot reach Redis.

      - alert: AdmitqNoScheduler
        expr: admitq_scheduler_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No scheduler leads, so no job can start.

      - alert: AdmitqSchedulerBehind
        expr: admitq_inbox_lag_seconds > 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The scheduler is {{ $value | humanizeDuration }} behind its inbox.

      - alert: AdmitqNoNodes
        expr: admitq_nodes{state="ready"} == 0 and on (instance) sum by (instance) (admitq_queue_waiting) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Jobs are waiting, and no node takes any.

      - alert: AdmitqQueueStuck
        expr: admitq_queue_head_wait_seconds > 3600 and admitq_queue_paused == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The first job in {{ $labels.queue }} has waited {{ $value | humanizeDuration }}.
          description: "`admitq why JOB` says what it waits for."

      - alert: AdmitqJobsFailing
        expr: |
          rate(admitq_jobs_failed_total[15m])
            > 0.2 * (rate(admitq_jobs_failed_total[15m]) + rate(admitq_jobs_finished_total[15m]))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: More than a fifth of the runs in {{ $labels.queue }} fail.

      - alert: AdmitqEvictionChurn
        expr: rate(admitq_jobs_evicted_total[30m]) > 0.5 * rate(admitq_jobs_admitted_total[30m])
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: More than half of the runs in {{ $labels.queue }} are evicted.
          description: Raise its quota or its `min_runtime`.

      - alert: AdmitqWarning
        expr: admitq_warnings > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "`admitq status` shows a warning, such as a stock RQ worker or a full Redis."
