# Prefill on a GPU: card 0, or the one that PREFILL_GPU names.
services:
  prefill:
    image: twinpool-prefill:cuda
    pull_policy: never
    build: {target: cuda}
    environment: {TWINPOOL_DEVICE: "cuda:0"}
    deploy:
      resources:
        reservations:
          devices: !override [{driver: nvidia, device_ids: ["${PREFILL_GPU:-0}"], capabilities: [gpu]}]
