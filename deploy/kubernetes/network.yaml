# Only twinpool's own pods reach the bridge. Anyone in the cluster reaches the API and the metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: twinpool
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: twinpool}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: twinpool}
      ports: [{port: 8100}, {port: 8101}]
    - ports: [{port: 8000}]
