name: twinpool

x-confined: &confined
  read_only: true
  tmpfs: ["/tmp:size=64m,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Each service has its own tag, since builds that race for one can fail. They share their layers.
x-twinpool: &twinpool
  <<: *confined
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: cpu
    args: [BASE_IMAGE, BUILD_IMAGE, WHEELS, TORCH_INDEX]  # Each only if it is set.
  init: true

x-environment: &environment
  HF_TOKEN: ${HF_TOKEN:-}
  HF_ENDPOINT:  # These two only if they are set.
  HF_HUB_OFFLINE:
  TWINPOOL_BRIDGE_SECRET: ${BRIDGE_SECRET:-}
  TWINPOOL_BRIDGE_SECRET_FILE: /secret/bridge
  TWINPOOL_DRAIN_TIME: 60s

x-serving: &serving
  <<: *twinpool
  restart: unless-stopped
  stop_grace_period: 75s  # The drain time, and a little more.
  volumes:
    - models:/models
    - ${MODEL_FOLDER:-models}:/mnt/models:ro
    - secret:/secret:ro
    - cores:/cores
    - shm:/dev/shm

x-worker: &worker
  <<: *serving
  depends_on:
    secret: {condition: service_completed_successfully}
  healthcheck:
    test:
      - CMD-SHELL
      - grep -q joined "$$TWINPOOL_HEALTH_FILE" && find "$$TWINPOOL_HEALTH_FILE" -newermt "-10 seconds" | grep -q .
    interval: 10s
    start_period: 30m  # The first start downloads the model.

x-worker-environment: &worker-environment
  <<: *environment
  TWINPOOL_ROUTER: tcp://router:8100
  TWINPOOL_HEALTH_FILE: /tmp/twinpool-health
  TWINPOOL_LEND_FOLDER: ${LEND_FOLDER-/cores}

services:
  secret:
    <<: *twinpool
    command:
      - sh
      - -ec
      - |
        umask 077
        [ -s /secret/bridge ] || python -c "import secrets; print(secrets.token_hex(32))" >/secret/bridge
    volumes: ["secret:/secret"]
    network_mode: none
    restart: "no"

  router:
    <<: *serving
    command: [twinpool, router, --host, 0.0.0.0, --port, "8000", --bridge, "tcp://0.0.0.0:8100"]
    environment:
      <<: *environment
      TWINPOOL_MODEL: ${MODEL:-}
      TWINPOOL_DRAFT_MODEL: ${DRAFT_MODEL:-}
      TWINPOOL_EMBEDDING_MODEL: ${EMBEDDING_MODEL:-}
      TWINPOOL_RERANK_MODEL: ${RERANK_MODEL:-}
      TWINPOOL_LEARN_DRAFTER: ${LEARN_DRAFTER:-}
      TWINPOOL_SERVED_MODEL_NAME: ${SERVED_MODEL_NAME:-}
      TWINPOOL_MAX_CONTEXT: ${MAX_CONTEXT:-}
      TWINPOOL_MAX_QUEUE_TIME: ${MAX_QUEUE_TIME:-}
      TWINPOOL_API_KEY: ${API_KEY:-}
    ports: ["${API_ADDRESS:-127.0.0.1}:8000:8000"]
    depends_on:
      secret: {condition: service_completed_successfully}
      # Compose stops services in the reverse order, and the router needs its workers to drain.
      prefill: {condition: service_started}
      decode: {condition: service_started}
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m

  prefill:
    <<: *worker
    command: [twinpool, prefill]
    environment:
      <<: *worker-environment
      TWINPOOL_THREADS: ${PREFILL_THREADS:-50%}
      TWINPOOL_MEMORY: ${PREFILL_MEMORY:-}
    mem_limit: ${PREFILL_MEMORY_LIMIT:-0}
    cpus: ${PREFILL_CPU_LIMIT:-0}

  decode:
    <<: *worker
    command: [twinpool, decode]
    environment:
      <<: *worker-environment
      TWINPOOL_THREADS: ${DECODE_THREADS:-50%}
      TWINPOOL_MEMORY: ${DECODE_MEMORY:-}
    mem_limit: ${DECODE_MEMORY_LIMIT:-0}
    cpus: ${DECODE_CPU_LIMIT:-0}

  embedder: &pooled
    <<: *worker
    profiles: [embedder]
    command: [twinpool, prefill, --device, cpu, --model, "${EMBEDDING_MODEL:-set-EMBEDDING_MODEL}"]
    environment:
      <<: *worker-environment
      TWINPOOL_LEND_FOLDER: ""
    cpu_shares: 110  # A tenth of a busy core, so that it stalls no chat.

  reranker:
    <<: *pooled
    profiles: [reranker]
    command: [twinpool, prefill, --device, cpu, --model, "${RERANK_MODEL:-set-RERANK_MODEL}"]

  demo:
    <<: *twinpool
    profiles: [demo]
    command: [python, -m, twinpool.bench.traffic, "http://router:8000"]
    environment:
      TWINPOOL_API_KEY: ${API_KEY:-}
    restart: unless-stopped
    depends_on:
      router: {condition: service_healthy}

  prometheus:
    <<: *confined
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["${DASHBOARD_ADDRESS:-127.0.0.1}:9090:9090"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    <<: *confined
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    restart: unless-stopped
    environment:
      # Anyone who reaches it may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/twinpool.json
    volumes: ["./grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    ports: ["${DASHBOARD_ADDRESS:-127.0.0.1}:3000:3000"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s

volumes:
  models:
  secret:
  cores:  # Where workers say that they are idle, at every step, so it is kept off the disk.
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1m,mode=1777"}
  shm:  # One for all the workers, so that KV crosses through it.
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1g,mode=1777"}
  prometheus:
  grafana:
