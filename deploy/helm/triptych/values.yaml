# A Hugging Face name, or a folder under /models (see modelFolder). With "", only `models` run.
model: HuggingFaceTB/SmolVLM-256M-Instruct

# Any other top-level key of Triptych's config, such as precision, ec, slo or upgrade.
# The chart moves a Valkey password from ec to a Secret.
config:
  log_format: json

# Build it from deploy/docker, and push it where the cluster can pull it.
image:
  repository: triptych
  tag: ""  # The chart's appVersion by default.
  pullPolicy: IfNotPresent
  pullSecrets: []
rayVersion: 2.61.0

# For the pods of pools that run vLLM, by config.engine or their own. Their device is gpu by default.
vllm:
  image: {}  # Keys as above. By default it is that image, with -vllm after its tag.
  sharedMemory: 8Gi  # vLLM's processes talk through /dev/shm. What they use counts as the pod's memory.

# A pool is a worker group with one replica in each pod. Set one to null to drop it.
#   role, device, withEncoder, tensorParallel                 as in the config
#   threads, kvCacheMb, scaling                               likewise
#   engine, enginePython, engineArgs                          likewise, for an lm pool
#   replicas, minReplicas, maxReplicas                        a number, or auto between the bounds
#   image, resources, nodeSelector, tolerations, affinity     for its pods
#   podsOf      another pool, whose pods it uses; so prefill and decode replicas can switch roles
# A gpu or neuron pool asks for tensorParallel such devices a pod, unless its resources say otherwise.
pools:
  gateway:
    replicas: 1
    resources:
      requests: {cpu: 1, memory: 2Gi}
      limits: {memory: 10Gi}  # For the default limits.buffered_mb. Add 6Gi for each of `models`.
  store:
    replicas: 1
    resources:
      requests: {cpu: 1, memory: 2Gi}
      limits: {memory: 2Gi}
  encoder:
    replicas: 1
    resources:
      limits: {cpu: 4, memory: 4Gi}
  lm:
    replicas: 1
    resources:
      limits: {cpu: 4, memory: 8Gi}

# Further models, behind the same gateways. Add one at the end, and remove one with `enabled: false`:
# any other change to the list makes KubeRay swap the Ray cluster.
#   - key: embedder
#     model: sentence-transformers/all-MiniLM-L6-v2
#     config: {limits: {requests: 64}}    Its own settings; see docs/reference/config.md.
#     pools: {encoder: {replicas: 1}}     As above, without gateways and stores.
models: []

# The most pods in any one pool. KubeRay applies a change only to a new Ray cluster.
maxPodsPerPool: 100

# Any change to this text makes KubeRay swap the Ray cluster, such as to move the head off a node.
swapId: ""

head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  # With a Redis or Valkey address, replicas, pins and adapters outlive the head's pod. Without one,
  # a disruption budget keeps the head from being evicted.
  faultTolerance:
    address: ""
    passwordSecret: ""  # A Secret with the key "password".

# An upgrade keeps each of these that it leaves empty. An install makes the API and admin keys.
secrets:
  existingSecret: ""  # With the keys api-key, admin-key and, if needed, hf-token.
  apiKey: ""
  adminKey: ""
  hfToken: ""  # For a private mirror, also set HF_ENDPOINT under env.
  # A Secret with an entry for each of `tenants`, which has its name and holds its keys. Gateways
  # mount it and follow its changes. Naming it, or another, makes KubeRay swap the Ray cluster.
  tenantKeys: ""

# Teams that share the cluster (docs/reference/tenants.md). A change replaces only the gateways.
#   search:
#     weight: 2
#     models: [embedder]
#     bestPriority: 0
#     limits: {requests: 64, requestsPerMinute: 600, tokensPerMinute: 100000}
tenants: {}

# A kubernetes.io/tls Secret. With it, the gateways speak only TLS.
tls:
  existingSecret: ""
  serverName: ""  # A DNS name in the certificate. With it, Prometheus verifies the gateways.
# A Secret with ca.crt, tls.crt and tls.key, which every pod mounts. With it, Triptych's services
# speak mutual TLS to each other. The certificate needs the DNS name triptych; see
# docs/reference/security.md.
clusterTls:
  existingSecret: ""

# Where downloaded models are kept: in each pod, or on a claim that all pods can write to.
modelCache:
  existingClaim: ""
  sizeLimit: ""  # Kubernetes evicts a pod whose own cache outgrows this.
# A claim that is mounted read-only at /models. With it, no pod needs to reach a hub.
modelFolder:
  existingClaim: ""

# Where pins, adapters loaded at run time, uploaded files and batches are kept. Set one of
# existingClaim, storageClass and url. With none, Ray's head keeps the first two, and the Files and
# Batch API refuse each call.
state:
  # A ReadWriteMany claim, which the head and gateways mount. Naming it swaps the Ray cluster.
  existingClaim: ""
  storageClass: ""  # The chart makes such a claim in this class. An uninstall leaves it.
  size: 50Gi
  url: ""  # s3://, gs:// or az://, a bucket and a prefix. Put its credentials under env.

sharedMemory: 1Gi
env: []  # For every pod.

service:
  type: ClusterIP
  annotations: {}

# Ways in from outside. Each is made for the hosts that are set; gRPC needs a host of its own.
# Neither passes /metrics, which needs no key.
ingress:
  host: ""
  grpcHost: ""
  className: ""
  tlsSecret: ""  # For both hosts. ingress-nginx serves gRPC only with TLS.
  annotations: {}  # Laid over ours, which set ingress-nginx's buffering, body size and timeouts.
routes:  # Gateway API's HTTPRoute and GRPCRoute.
  host: ""
  grpcHost: ""
  parentRefs: []  # Such as [{name: public, namespace: gateways}].

networkPolicy:
  enabled: true
  clients: []  # NetworkPolicy peers that may reach the gateways; anyone, if empty.
  operator:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

serviceMonitor:
  enabled: false  # Needs the Prometheus operator.
  interval: 15s
  usage: false  # Also scrape each tenant's usage, with the admin key. Under TLS, set tls.serverName.
  alerts: false  # Also make a PrometheusRule, with the alerts in templates/prometheusrule.yaml.
  labels: {}  # For both objects.

disruptionBudget:
  enabled: true
