# On the first of two hosts: open the bridge, and leave decoding to the second.
services:
  router:
    ports: ["${BRIDGE_ADDRESS:-0.0.0.0}:8100:8100"]
    depends_on:
      decode: {condition: service_started, required: false}
  prefill:
    environment:
      TWINPOOL_THREADS: ${PREFILL_THREADS:-100%}
  decode:
    scale: 0
