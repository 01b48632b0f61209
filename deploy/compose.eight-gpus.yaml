# Eight cards: 0 to 3 read prompts, and 4 to 7 decode. To move one, change the service that it extends.
x-on-a-card: &on-a-card
  pull_policy: never
  build: {target: cuda}
  environment:
    TWINPOOL_DEVICE: "cuda:0"  # A container sees only its own card.
    TWINPOOL_THREADS: "2"

services:
  prefill:
    <<: *on-a-card
    image: twinpool-prefill:cuda
    deploy:
      resources:
        reservations:
          devices: !override [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  prefill-1:
    <<: *on-a-card
    image: twinpool-prefill-1:cuda
    extends: {file: compose.yaml, service: prefill}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
  prefill-2:
    <<: *on-a-card
    image: twinpool-prefill-2:cuda
    extends: {file: compose.yaml, service: prefill}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["2"], capabilities: [gpu]}]
  prefill-3:
    <<: *on-a-card
    image: twinpool-prefill-3:cuda
    extends: {file: compose.yaml, service: prefill}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["3"], capabilities: [gpu]}]
  decode:
    <<: *on-a-card
    image: twinpool-decode:cuda
    deploy:
      resources:
        reservations:
          devices: !override [{driver: nvidia, device_ids: ["4"], capabilities: [gpu]}]
  decode-5:
    <<: *on-a-card
    image: twinpool-decode-5:cuda
    extends: {file: compose.yaml, service: decode}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["5"], capabilities: [gpu]}]
  decode-6:
    <<: *on-a-card
    image: twinpool-decode-6:cuda
    extends: {file: compose.yaml, service: decode}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["6"], capabilities: [gpu]}]
  decode-7:
    <<: *on-a-card
    image: twinpool-decode-7:cuda
    extends: {file: compose.yaml, service: decode}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["7"], capabilities: [gpu]}]
  router:
    depends_on:  # So that it drains before they stop.
      prefill-1: {condition: service_started}
      prefill-2: {condition: service_started}
      prefill-3: {condition: service_started}
      decode-5: {condition: service_started}
      decode-6: {condition: service_started}
      decode-7: {condition: service_started}
