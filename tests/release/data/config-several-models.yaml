# The keys of version 1 that config-every-key.yaml has no room for.
version: 1
cluster_tls: {ca: /tls/ca.pem, cert: /tls/cert.pem, key: /tls/key.pem}
pools:
  gateway: {replicas: 2}
models:
  vision:
    model: org/vision
    slo: {ttft_seconds: 5, token_seconds: 0.1}
    devices: 8
    pools: {encoder: {max_replicas: 8}, lm: {max_replicas: 4}}
  embedder:
    model: org/embedder
    limits: {requests: 64}
