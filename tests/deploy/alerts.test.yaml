# Each alert is silent on sound figures, and fires on bad ones:  promtool test rules alerts.test.yaml
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="twinpool"}', values: 1x30}
    alert_rule_test:
      - alertname: TwinpoolRouterDown
        eval_time: 25m
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'up{job="twinpool"}', values: 0x30}
    alert_rule_test:
      - alertname: TwinpoolRouterDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: twinpool}
            exp_annotations:
              summary: Prometheus cannot reach the router.
              action: Read the router's log, and start it again; workers rejoin by themselves.
  - interval: 1m
    input_series:
      - {series: 'twinpool_workers{pool="decode"}', values: 1x30}
    alert_rule_test:
      - alertname: TwinpoolPoolEmpty
        eval_time: 25m
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'twinpool_workers{pool="decode"}', values: 0x30}
    alert_rule_test:
      - alertname: TwinpoolPoolEmpty
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, pool: decode}
            exp_annotations:
              summary: A pool has no worker.
              action: Read its workers' logs for a wrong secret, a wrong model or too little memory.
  - interval: 1m
    input_series:
      - {series: 'twinpool_requests_total{finish_reason="error"}', values: 0+1x30}
      - {series: 'twinpool_requests_total{finish_reason="stop"}', values: 0+99x30}
    alert_rule_test:
      - alertname: TwinpoolRequestsFailing
        eval_time: 25m
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'twinpool_requests_total{finish_reason="error"}', values: 0+9x30}
      - {series: 'twinpool_requests_total{finish_reason="stop"}', values: 0+99x30}
    alert_rule_test:
      - alertname: TwinpoolRequestsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: More than 2% of requests fail.
              action: Find end=error in the router's log, and read the workers' logs from that time.
  - interval: 1m
    input_series:
      - {series: 'twinpool_time_to_first_token_seconds_bucket{le="0.1"}', values: 0+60x30}
      - {series: 'twinpool_time_to_first_token_seconds_bucket{le="10"}', values: 0+60x30}
      - {series: 'twinpool_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+60x30}
      - {series: 'twinpool_latency_limit_seconds{latency="ttft"}', values: 1x30}
    alert_rule_test:
      - alertname: TwinpoolFirstTokenSlow
        eval_time: 25m
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'twinpool_time_to_first_token_seconds_bucket{le="0.1"}', values: 0x30}
      - {series: 'twinpool_time_to_first_token_seconds_bucket{le="10"}', values: 0+60x30}
      - {series: 'twinpool_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+60x30}
      - {series: 'twinpool_latency_limit_seconds{latency="ttft"}', values: 1x30}
    alert_rule_test:
      - alertname: TwinpoolFirstTokenSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The p95 time to first token is over its limit.
              action: If prefill takes the time, add prefill workers; if the queue does, add to the pool where sequences wait.
  - interval: 1m
    input_series:
      - {series: 'twinpool_time_between_tokens_seconds_bucket{le="0.1"}', values: 0+60x30}
      - {series: 'twinpool_time_between_tokens_seconds_bucket{le="10"}', values: 0+60x30}
      - {series: 'twinpool_time_between_tokens_seconds_bucket{le="+Inf"}', values: 0+60x30}
      - {series: 'twinpool_latency_limit_seconds{latency="tbt"}', values: 1x30}
    alert_rule_test:
      - alertname: TwinpoolTokensSlow
        eval_time: 25m
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'twinpool_time_between_tokens_seconds_bucket{le="0.1"}', values: 0x30}
      - {series: 'twinpool_time_between_tokens_seconds_bucket{le="10"}', values: 0+60x30}
      - {series: 'twinpool_time_between_tokens_seconds_bucket{le="+Inf"}', values: 0+60x30}
      - {series: 'twinpool_latency_limit_seconds{latency="tbt"}', values: 1x30}
    alert_rule_test:
      - alertname: TwinpoolTokensSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The p95 time between tokens is over its limit.
              action: Add decode workers, or lower --tbt-target; twinpool status says why requests leave the split path.
  - interval: 1m
    input_series:
      - {series: 'twinpool_worker_kv_usage_ratio{pool="decode"}', values: 0.5x30}
    alert_rule_test:
      - alertname: TwinpoolKvNearlyFull
        eval_time: 25m
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'twinpool_worker_kv_usage_ratio{pool="decode"}', values: 0.95x30}
    alert_rule_test:
      - alertname: TwinpoolKvNearlyFull
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, pool: decode}
            exp_annotations:
              summary: A pool's KV is nearly all in use, so requests wait or are preempted.
              action: Give its workers more --memory, or add one.
  - interval: 1m
    input_series:
      - {series: 'twinpool_link_up', values: 1x30}
    alert_rule_test:
      - alertname: TwinpoolLinkDown
        eval_time: 25m
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'twinpool_link_up', values: 0x30}
    alert_rule_test:
      - alertname: TwinpoolLinkDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A prefill worker cannot reach a decode worker.
              action: twinpool status names the pair; check the firewall, and the decode worker's --advertise.
  - interval: 1m
    input_series:
      - {series: 'twinpool_workers_lost_total', values: 1x30}
    alert_rule_test:
      - alertname: TwinpoolWorkersFlapping
        eval_time: 25m
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'twinpool_workers_lost_total', values: 0+1x30}
    alert_rule_test:
      - alertname: TwinpoolWorkersFlapping
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Workers keep dying or freezing.
              action: Look for out-of-memory kills and for breaks in the network.
  - interval: 1m
    input_series:
      - {series: 'twinpool_requests_refused_total{reason="no_worker"}', values: 3x30}
      - {series: 'twinpool_requests_refused_total{reason="overloaded"}', values: 0+1x30}
    alert_rule_test:
      - alertname: TwinpoolRequestsRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, reason: overloaded}
            exp_annotations:
              summary: Requests are being turned away.
              action: For overloaded, add workers; for no_worker, see twinpool status.
