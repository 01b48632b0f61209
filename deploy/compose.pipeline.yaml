# On each host of a pipeline: one rank of the one worker. The first host also runs the rest.
services:
  router:
    ports: ["${BRIDGE_ADDRESS:-0.0.0.0}:8100:8100"]
    depends_on:
      decode: {condition: service_started, required: false}
  prefill:
    network_mode: host  # Ranks dial each other's own addresses, on ports that they pick.
    environment:
      TWINPOOL_ROUTER: tcp://${ROUTER_HOST:-set-ROUTER_HOST.invalid}:8100
      TWINPOOL_BRIDGE_SECRET_FILE: ""  # Each host would make another.
      TWINPOOL_PIPELINE_PARALLEL: ${STAGES:-2}
      TWINPOOL_GROUP: pipeline
      TWINPOOL_GROUP_ADDRESS: ${THIS_HOST:-set-THIS_HOST.invalid}
      TWINPOOL_THREADS: ${PREFILL_THREADS:-100%}
      TWINPOOL_LEND_FOLDER: ""
  decode:
    scale: 0
