global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: twinpool
    static_configs:
      - targets: ["router:8000"]  # The router reports for its workers too.
