apiVersion: v1
kind: Namespace
metadata:
  name: twinpool
---
# Its keys are added with `kubectl patch`, so that none is in a file and no later apply removes one:
# TWINPOOL_BRIDGE_SECRET, and if wanted TWINPOOL_API_KEY and HF_TOKEN.
apiVersion: v1
kind: Secret
metadata:
  name: twinpool
type: Opaque
