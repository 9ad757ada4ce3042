# The cluster that `ray up` deploys. docs/config.md lists every key.
version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
host: 0.0.0.0
pools:
  # A pool takes an accelerator node with `device: gpu` or `device: neuron`.
  encoder:
    min_replicas: 1
    max_replicas: 4
    resources: {CPU: 4}
  lm:
    resources: {CPU: 4}
