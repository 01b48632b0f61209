apiVersion: 1
providers:
  - name: twinpool
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
