# Every key of version 1, with a value that is not its default.
version: 1
model: org/model
served_model_name: served
precision: bfloat16
model_impl: transformers
chat_template: "{{ messages }}"
parse_special_tokens: false
speculate: "off"
kv_transport: tcp
local_prefill_tokens: 64
adapter_cache_mb: 90.5
slo: {ttft_seconds: 2.5, token_seconds: 0.25, attainment: 0.8}
ec: file:///embeddings?max_mb=64
upgrade: in-place
host: 0.0.0.0
grpc_port: 50052
http_port: 8001
allow_no_key: true
tls: {cert: /tls/cert.pem, key: /tls/key.pem}
cache_per_key: true
allow_public_media: false
allow_media_hosts: [media.example]
media_folder: /media
limits:
  requests: 11
  buffered_mb: 120.5
  request_mb: 13.5
  media: 14
  pages: 12
  pixels: 15000000
  processed_pixels: 1600000
  frames: 17
  media_seconds: 18.5
  adapter_mb: 19.5
  json_depth: 20
  values: 21000
  request_seconds: 220.5
  client_seconds: 23.5
  fetch_seconds: 24.5
  redirects: 0
media: {min_pixels: 3136, max_pixels: 200704, longest_edge: 512, num_frames: 8, fps: 0.5}
adapters: {tuned: org/adapter}
max_adapters: 3
threads: 4
kv_cache_mb: 500.5
context_length: 600
store_mb: 700
encoder_cache_tokens: 800
max_sequences: 9
prefill_tokens: 1000
lease_seconds: 31.5
replica_wait_seconds: 32.5
drain_seconds: 33.5
silence_seconds: 34.5
stall_seconds: 35.5
log_format: json
log_requests: false
otlp_endpoint: http://collector.example:4318
pools:
  lm:
    role: lm
    with_encoder: true
    device: gpu
    tensor_parallel: 2
    resources: {CPU: 4, GPU: 1, memory: 1073741824, own: 0.5}
    labels: {kind: compute}
    replicas: auto
    min_replicas: 2
    max_replicas: 6
    threads: 3
    kv_cache_mb: 400.5
    scaling:
      queue_seconds: 1.5
      queue_tokens: 2000
      kv_use: 0.5
      token_seconds: 0.25
      requests: 50
      grow_after_seconds: 6.5
      shrink_after_seconds: 70.5
  spare: {role: encoder, replicas: 0, min_replicas: 0}
