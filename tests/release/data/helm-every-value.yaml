# Every released value but `config`, which the test fills from config-every-key.yaml, and
# secrets.existingSecret, which would hide the other secrets.
model: /models/mine
image: {repository: registry.example/all, tag: all, pullPolicy: Always, pullSecrets: [pull-all]}
rayVersion: 2.61.1
pools:
  lm: null
  big:
    role: lm
    device: gpu
    withEncoder: true
    tensorParallel: 2
    threads: 3
    kvCacheMb: 400.5
    replicas: auto
    minReplicas: 3
    maxReplicas: 6
    scaling:
      queue_seconds: 1.5
      queue_tokens: 2000
      kv_use: 0.5
      token_seconds: 0.25
      requests: 50
      grow_after_seconds: 6.5
      shrink_after_seconds: 70.5
    image: {repository: registry.example/big, tag: big, pullPolicy: Never, pullSecrets: [pull-big]}
    resources: {limits: {memory: 9Gi}}
    nodeSelector: {zone: big}
    tolerations: [{key: big, operator: Exists}]
    affinity: {podAffinity: {}}
maxPodsPerPool: 7
head:
  resources: {limits: {memory: 5Gi}}
  nodeSelector: {zone: head}
  tolerations: [{key: head, operator: Exists}]
  affinity: {nodeAffinity: {}}
  faultTolerance: {address: "valkey.example:6379", passwordSecret: valkey}
secrets: {existingSecret: "", apiKey: api, adminKey: admin, hfToken: hub}
tls: {existingSecret: certificate}
modelCache: {existingClaim: cache, sizeLimit: 6Gi}
modelFolder: {existingClaim: models}
sharedMemory: 3Gi
env: [{name: OURS, value: set}]
service: {type: LoadBalancer, annotations: {note: ours}}
networkPolicy:
  enabled: true
  clients: [{podSelector: {matchLabels: {app: client}}}]
  operator: [{podSelector: {matchLabels: {app: operator}}}]
serviceMonitor: {enabled: true, interval: 45s, labels: {team: ours}}
disruptionBudget: {enabled: true}
global: {ours: set}
