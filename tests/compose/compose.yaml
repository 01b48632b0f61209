# Goes on top of the real files in these tests. No build may use the network, and nothing is pulled.
x-offline: &offline
  build: {network: none}

services:
  secret: *offline
  router:
    <<: *offline
    environment: {TWINPOOL_PRECISION: "${TEST_PRECISION:-auto}"}
    mem_limit: ${TEST_ROUTER_LIMIT:-0}
  prefill: *offline
  decode: *offline
  embedder: *offline
  demo: *offline
  prometheus: {pull_policy: never}
  grafana: {profiles: !override [absent]}  # Debian has no package to make a stand-in from.
