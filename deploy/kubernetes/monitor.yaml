apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: twinpool
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: twinpool, app.kubernetes.io/component: router}
  endpoints:
    - {port: metrics, interval: 5s}
