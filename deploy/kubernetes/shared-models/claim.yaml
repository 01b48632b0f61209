apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  # storageClassName: nfs
  accessModes: [ReadWriteMany]  # With file locks, by which first starts take turns.
  resources:
    requests: {storage: 100Gi}
