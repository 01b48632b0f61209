# One more prefill worker, whose two ranks are pods. If either dies both end, and both start again.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ranks
  labels: {app.kubernetes.io/component: ranks}
spec:
  serviceName: ranks
  replicas: 2  # As --nnodes. It is one worker, so no autoscaler may change it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: ranks}
  template:
    metadata:
      labels: {app.kubernetes.io/component: ranks}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rank
          image: twinpool-cuda
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=ranks-0.ranks
            - --shutdown-timeout=70
            - --no-python
            - twinpool
            - prefill
            - --device=cuda:0
            - --context-parallel=2
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          envFrom:
            - configMapRef: {name: twinpool}
            - secretRef: {name: twinpool}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 9Gi}  # The last is for models.
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: ranks}
---
# Ranks use ports of their own choosing, and no encryption. Only they may reach each other there.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ranks
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: ranks}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: ranks}
