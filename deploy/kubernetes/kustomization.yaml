apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: twinpool
labels:
  - pairs: {app.kubernetes.io/name: twinpool}
    includeSelectors: true
resources: [shared.yaml, router.yaml, prefill.yaml, decode.yaml, network.yaml, monitor.yaml]

# Name the images that you have built and pushed.
images:
  - {name: twinpool-cpu, newName: registry.example/twinpool, newTag: cpu}
  - {name: twinpool-cuda, newName: registry.example/twinpool, newTag: cuda}

# Any option of the router or of the workers can be set here.
configMapGenerator:
  - name: twinpool
    literals:
      - TWINPOOL_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
      - TWINPOOL_ROUTER=tcp://bridge:8100
      - TWINPOOL_DRAIN_TIME=60s
      - TWINPOOL_THREADS=2
      - TWINPOOL_HEALTH_FILE=/tmp/twinpool-health
