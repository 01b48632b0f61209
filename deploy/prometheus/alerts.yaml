groups:
  - name: twinpool
    rules:
      - alert: TwinpoolRouterDown
        expr: up{job="twinpool"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot reach the router.
          action: Read the router's log, and start it again; workers rejoin by themselves.
      - alert: TwinpoolPoolEmpty
        expr: sum by (model, pool) (twinpool_workers) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A pool has no worker.
          action: Read its workers' logs for a wrong secret, a wrong model or too little memory.
      - alert: TwinpoolRequestsFailing
        expr: >
          sum by (model) (rate(twinpool_requests_total{finish_reason="error"}[5m]))
          > 0.02 * sum by (model) (rate(twinpool_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 2% of requests fail.
          action: Find end=error in the router's log, and read the workers' logs from that time.
      - alert: TwinpoolRequestsRefused
        expr: sum by (reason) (rate(twinpool_requests_refused_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests are being turned away.
          action: For overloaded, add workers; for no_worker, see twinpool status.
      - alert: TwinpoolFirstTokenSlow
        expr: >
          histogram_quantile(0.95, sum by (le, model) (rate(twinpool_time_to_first_token_seconds_bucket[5m])))
          > max by (model) (twinpool_latency_limit_seconds{latency="ttft"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 time to first token is over its limit.
          action: If prefill takes the time, add prefill workers; if the queue does, add to the pool where sequences wait.
      - alert: TwinpoolTokensSlow
        expr: >
          histogram_quantile(0.95, sum by (le, model) (rate(twinpool_time_between_tokens_seconds_bucket[5m])))
          > max by (model) (twinpool_latency_limit_seconds{latency="tbt"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 time between tokens is over its limit.
          action: Add decode workers, or lower --tbt-target; twinpool status says why requests leave the split path.
      - alert: TwinpoolKvNearlyFull
        expr: avg by (model, pool) (twinpool_worker_kv_usage_ratio) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A pool's KV is nearly all in use, so requests wait or are preempted.
          action: Give its workers more --memory, or add one.
      - alert: TwinpoolLinkDown
        expr: sum(1 - twinpool_link_up) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A prefill worker cannot reach a decode worker.
          action: twinpool status names the pair; check the firewall, and the decode worker's --advertise.
      - alert: TwinpoolWorkersFlapping
        expr: sum(increase(twinpool_workers_lost_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying or freezing.
          action: Look for out-of-memory kills and for breaks in the network.
