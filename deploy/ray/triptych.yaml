# The cluster that `ray up` deploys. docs/reference/config.md lists every setting.
version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
host: 0.0.0.0
# Keeps pins, adapters and batches through a restart of the head. Gateways must see it too, so if you
# place them on workers, name a shared folder or a bucket, or delete this line.
state: ~/triptych/state
pools:
  # A pool takes an accelerator node with `device: gpu` or `device: neuron`.
  encoder:
    min_replicas: 1
    max_replicas: 4
    resources: {CPU: 4}
  lm:
    resources: {CPU: 4}
