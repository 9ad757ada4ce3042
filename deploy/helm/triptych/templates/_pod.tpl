{{- define "triptych.securityContext" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* A pool's container resources, with its accelerators. */}}
{{- define "triptych.resources" -}}
{{- $resources := deepCopy (.resources | default dict) -}}
{{- with get (dict "gpu" "nvidia.com/gpu" "neuron" "aws.amazon.com/neuroncore") (.device | default "cpu") -}}
  {{- $resources = merge $resources (dict "limits" (dict . (int ($.tensorParallel | default 1)))) -}}
{{- end -}}
{{- toJson $resources -}}
{{- end -}}

{{/* A group's custom Ray resources. Takes name and pool.
     JSON in single quotes is the one form that KubeRay, Ray's autoscaler and the shell all read.
     The group's own `resources` field would not do: KubeRay takes a name that ends in "gpu" there,
     such as pool-lm-gpu, for a count of GPUs. */}}
{{- define "triptych.rayResources" -}}
{{- $resources := dict (printf "pool-%s" .name) (int .pool.ranks) -}}
{{- /* The autoscaler finds GPUs in a container's limits, but not Neuron cores. */ -}}
{{- with dig "limits" "aws.amazon.com/neuroncore" 0 (include "triptych.resources" .pool | fromJson) -}}
  {{- $_ := set $resources "neuron_cores" (int .) -}}
{{- end -}}
{{- toJson $resources | squote -}}
{{- end -}}

{{/* How long a pod that is deleted goes on running: until its cluster's gateways have drained. */}}
{{- define "triptych.stopSeconds" -}}
{{- $config := include "triptych.config" . | fromYaml -}}
{{- add (int $config.notice_seconds) (int $config.drain_seconds) 5 -}}
{{- end -}}

{{/* A pod template. Takes root, name, pool and annotations; the head's role is "head". */}}
{{- define "triptych.pod" -}}
{{- $values := .root.Values -}}
{{- $config := include "triptych.config" .root | fromYaml -}}
{{- $image := deepCopy $values.image -}}
{{- $sharedMemory := $values.sharedMemory -}}
{{- if .pool.onVllm -}}
  {{- /* The defaults allow for `--reuse-values` from a chart that had no such values. */ -}}
  {{- $_ := set $image "tag" (printf "%s-vllm" ($image.tag | default .root.Chart.AppVersion)) -}}
  {{- $image = mergeOverwrite $image (($values.vllm).image | default dict) -}}
  {{- $sharedMemory = ($values.vllm).sharedMemory | default "8Gi" -}}
{{- end -}}
{{- $image = mergeOverwrite $image (.pool.image | default dict) -}}
{{- $certificate := and (eq .pool.role "gateway") $values.tls.existingSecret -}}
{{- $tenantKeys := and (eq .pool.role "gateway") $values.secrets.tenantKeys -}}
{{- $hasKeys := has .pool.role (list "head" "gateway") -}}
{{- $stateClaim := and $hasKeys (include "triptych.stateClaim" .root) -}}
{{- $stopSeconds := include "triptych.stopSeconds" .root -}}
{{- $annotations := deepCopy .annotations -}}
{{- with .pool.tolerations -}}
  {{- /* KubeRay leaves tolerations out when it looks for a change, but not annotations. */ -}}
  {{- $_ := set $annotations "triptych/tolerations" (toJson . | sha256sum) -}}
{{- end -}}
metadata:
  labels:
    {{- include "triptych.labels" .root | nindent 4 }}
    triptych/pool: {{ .name | quote }}
    triptych/role: {{ .pool.role }}
  annotations: {{ toJson $annotations }}
spec:
  enableServiceLinks: false  # A Service named triptych would set TRIPTYCH_* variables.
  {{- if ne .pool.role "head" }}
  automountServiceAccountToken: false
  {{- end }}
  terminationGracePeriodSeconds: {{ add $stopSeconds 10 }}
  securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, runAsNonRoot: true}
  {{- with $image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ . | quote }}
    {{- end }}
  {{- end }}
  {{- range $key, $value := pick .pool "nodeSelector" "tolerations" "affinity" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  containers:
    - name: ray
      image: "{{ $image.repository }}:{{ $image.tag | default .root.Chart.AppVersion }}"
      imagePullPolicy: {{ $image.pullPolicy }}
      resources: {{ include "triptych.resources" .pool }}
      securityContext:
        {{- include "triptych.securityContext" . | nindent 8 }}
      env:
        - {name: XDG_CACHE_HOME, value: /cache}
        - {name: TRIPTYCH_LOG_FILE, value: /proc/1/fd/2}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        - {name: RAY_worker_niceness, value: "0"}
        {{- if not $values.modelCache.existingClaim }}
        - {name: TRIPTYCH_PRUNE_MODELS, value: "1"}
        {{- end }}
        {{- if eq .pool.role "head" }}
        {{- /* KubeRay sends a config only once, so Serve must not give up while a hub is down. */}}
        - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: "1000000000"}
        {{- /* KubeRay points this Service at the active head, from which a new one copies its pins. */}}
        - {name: TRIPTYCH_ACTIVE_HEAD, value: "{{ include "triptych.name" .root }}-head-svc:8270"}
        {{- end }}
        {{- if $hasKeys }}
        - {name: TRIPTYCH_SECRETS_FOLDER, value: /secrets}
        {{- end }}
        {{- if eq .pool.role "gateway" }}
        {{- /* It is on no volume, so a container that restarts does not find it. */}}
        - {name: TRIPTYCH_DRAIN_FILE, value: /tmp/triptych-drain}
        {{- end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
      {{- if eq .pool.role "head" }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        - {name: handover, containerPort: 8270}
        - {name: serve, containerPort: 8000}  # Unused, but KubeRay wants one.
      {{- else if eq .pool.role "gateway" }}
      ports:
        - {name: http, containerPort: {{ $config.http_port }}}
        - {name: grpc, containerPort: {{ $config.grpc_port }}}
      {{- end }}
      {{- /* KubeRay's own readiness probe would wait for Serve's proxy, which is off. */}}
      readinessProbe:
        {{- if eq .pool.role "gateway" }}
        httpGet: {path: /health/accepting, port: http, scheme: {{ ternary "HTTPS" "HTTP" (hasKey $config "tls") }}}
        {{- else }}
        httpGet: {path: /api/healthz, port: 52365}
        {{- end }}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 3
      livenessProbe:
        httpGet: {path: /api/healthz, port: 52365}
        initialDelaySeconds: 30
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 120  # Long enough for a fault-tolerant head to come back.
      {{- /* Ray ends its actors at SIGTERM, and a swap deletes all of a cluster's pods at once. So
             gateways drain before that signal, and the other pods serve them meanwhile. */}}
      lifecycle:
        preStop:
          {{- if eq .pool.role "gateway" }}
          exec: {command: [sh, -c, 'touch "$TRIPTYCH_DRAIN_FILE"; sleep {{ $stopSeconds }}']}
          {{- else }}
          exec: {command: [sleep, {{ $stopSeconds | quote }}]}
          {{- end }}
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: model-cache, mountPath: /cache}
        {{- if $hasKeys }}
        - {name: secrets, mountPath: /secrets, readOnly: true}
        {{- end }}
        {{- if $values.modelFolder.existingClaim }}
        - {name: models, mountPath: /models, readOnly: true}
        {{- end }}
        {{- if $stateClaim }}
        - {name: state, mountPath: /state}
        {{- end }}
        {{- if $certificate }}
        - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
        {{- if $tenantKeys }}
        - {name: tenant-keys, mountPath: /tenant-keys, readOnly: true}
        {{- end }}
        {{- if ($values.clusterTls).existingSecret }}
        - {name: cluster-tls, mountPath: /cluster-tls, readOnly: true}
        {{- end }}
  volumes:
    {{- if $hasKeys }}
    {{- /* Kubernetes renews files, but not variables. `env` overrules a file. */}}
    {{- $secrets := dict "TRIPTYCH_API_KEY" "api-key" "TRIPTYCH_ADMIN_KEY" "admin-key" }}
    {{- if eq .pool.role "head" }}
    {{- $_ := set $secrets "HF_TOKEN" "hf-token" }}
    {{- end }}
    {{- range $values.env }}
    {{- $_ := unset $secrets .name }}
    {{- end }}
    {{- $items := list }}
    {{- range $variable, $key := $secrets }}
    {{- $items = append $items (dict "key" $key "path" $variable) }}
    {{- end }}
    {{- /* Each is optional: KubeRay cleans up Redis with a copy of the head's pod, after Helm has
           deleted the Secrets. */}}
    - name: secrets
      {{- if and (eq .pool.role "head") (include "triptych.ec" .root | fromJson).password }}
      projected:
        sources:
          - secret:
              name: {{ include "triptych.name" .root }}-ec
              optional: true
              items: [{key: password, path: TRIPTYCH_VALKEY_PASSWORD}]
          {{- if $items }}
          - secret:
              name: {{ include "triptych.secret" .root }}
              optional: true
              items: {{ toJson $items }}
          {{- end }}
      {{- else if $items }}
      secret:
        secretName: {{ include "triptych.secret" .root }}
        optional: true
        items: {{ toJson $items }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- end }}
    {{- with ($values.clusterTls).existingSecret }}
    - name: cluster-tls
      secret: {secretName: {{ . | quote }}}
    {{- end }}
    {{- if $certificate }}
    - name: tls
      secret: {secretName: {{ $certificate | quote }}}
    {{- end }}
    {{- if $tenantKeys }}
    {{- /* It lists no items, so that a new tenant changes no pod. */}}
    - name: tenant-keys
      secret: {secretName: {{ $tenantKeys | quote }}}
    {{- end }}
    {{- if $stateClaim }}
    - name: state
      persistentVolumeClaim: {claimName: {{ $stateClaim | quote }}}
    {{- end }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $sharedMemory | quote }}}
    - name: model-cache
      {{- with $values.modelCache.existingClaim }}
      persistentVolumeClaim: {claimName: {{ . | quote }}}
      {{- else }}
      emptyDir: { {{- with $values.modelCache.sizeLimit }}sizeLimit: {{ . | quote }}{{ end -}} }
      {{- end }}
    {{- with $values.modelFolder.existingClaim }}
    - name: models
      persistentVolumeClaim: {claimName: {{ . | quote }}, readOnly: true}
    {{- end }}
{{- end -}}
