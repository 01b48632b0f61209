# On the second of two hosts: only a decode worker, which joins the first host's router.
services:
  decode:
    scale: 1
    environment:
      TWINPOOL_ROUTER: tcp://${ROUTER_HOST:-set-ROUTER_HOST.invalid}:8100
      TWINPOOL_ADVERTISE: ${THIS_HOST:-set-THIS_HOST.invalid}
      TWINPOOL_BRIDGE_SECRET_FILE: ""  # Only the first host's secret will do.
      TWINPOOL_BRIDGE_HOST: 0.0.0.0
      TWINPOOL_BRIDGE_PORT: "8101"
      TWINPOOL_THREADS: ${DECODE_THREADS:-100%}
    ports: ["${BRIDGE_ADDRESS:-0.0.0.0}:8101:8101"]
  router: {profiles: [first-host]}
  prefill: {profiles: [first-host]}
  prometheus: {profiles: [first-host]}
  grafana: {profiles: [first-host]}
  demo: {profiles: !override [first-host]}
