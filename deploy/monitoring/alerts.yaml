# Prometheus rules, for replicas that are scraped as the job "batchwell". docs/operations.md has the remedies.
groups:
  - name: batchwell
    rules:
      - alert: BatchwellJobWaiting
        expr: max by (job_id) (batchwell_job_wait_seconds) > 60
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_id }} has had no batch for over a minute. `batchwell status` says why.
      - alert: BatchwellReplicaDown
        expr: up{job="batchwell"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.instance }} does not answer. Its ranks go on at the others.
      - alert: BatchwellNoReplicaReady
        expr: absent(batchwell_ready == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready. Trainers fail when their timeout has passed.
      - alert: BatchwellReplicaNotReady
        expr: batchwell_ready == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The workers of {{ $labels.instance }} make no progress.
      - alert: BatchwellWorkersReplaced
        expr: increase(batchwell_worker_replacements_total{reason!="abandoned"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps replacing workers: {{ $labels.reason }}."
      - alert: BatchwellWorkersBusy
        expr: min_over_time(batchwell_queued_calls[10m]) > 0 and on (instance) rate(batchwell_stream_wait_seconds_sum[10m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.instance }} wait for its workers. Add workers or replicas.
      - alert: BatchwellSlowRead
        expr: batchwell_read_wait_seconds > 20
        labels: {severity: warning}
        annotations:
          summary: A read of {{ $labels.instance }} hangs. `batchwell status` names the file.
      - alert: BatchwellSourceErrors
        expr: sum by (job_id, source) (increase(batchwell_source_errors_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} can't read its source {{ $labels.source }}. The replica's log says why.
      - alert: BatchwellCacheDown
        expr: min by (instance, tier) (batchwell_cache_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't read or write its {{ $labels.tier }}, and computes more itself."
      - alert: BatchwellDamagedValues
        expr: increase(batchwell_damaged_values_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} finds damaged values in its {{ $labels.tier }}. Check that machine."
