# A config as the first release wrote it. Every later release must read it.
version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
served_model_name: smol
precision: int8
ec: store://
host: 127.0.0.1
grpc_port: 50052
http_port: 8001
allow_media_hosts: [pictures.example.com]
context_length: 4096
drain_seconds: 12.5
log_format: json
upgrade: in-place
pools:
  gateway: {replicas: 2}
  fast:
    role: encoder
    device: gpu
    min_replicas: 0
    max_replicas: 8
    resources: {GPU: 0.5}
    labels: {zone: a}
    scaling: {queue_seconds: 2, shrink_after_seconds: 600}
  encoder:
    replicas: 2
    resources: {CPU: 4}
  prefill:
  decode: {replicas: auto, threads: 8, kv_cache_mb: 2048}
