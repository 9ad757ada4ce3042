{{- define "triptych.securityContext" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* A pod template. Takes root, name and pool; the head's role is "head". */}}
{{- define "triptych.pod" -}}
{{- $values := .root.Values -}}
{{- $config := include "triptych.config" .root | fromYaml -}}
{{- $image := mergeOverwrite (deepCopy $values.image) (.pool.image | default dict) -}}
{{- $resources := deepCopy (.pool.resources | default dict) -}}
{{- $device := get (dict "gpu" "nvidia.com/gpu" "neuron" "aws.amazon.com/neuroncore") (.pool.device | default "cpu") -}}
{{- $certificate := and (eq .pool.role "gateway") $values.tls.existingSecret -}}
{{- if $device -}}
  {{- $resources = merge $resources (dict "limits" (dict $device (int (.pool.tensorParallel | default 1)))) -}}
{{- end -}}
metadata:
  labels:
    {{- include "triptych.labels" .root | nindent 4 }}
    triptych/pool: {{ .name | quote }}
    triptych/role: {{ .pool.role }}
spec:
  enableServiceLinks: false  # A Service named triptych would set TRIPTYCH_* variables.
  {{- if ne .pool.role "head" }}
  automountServiceAccountToken: false
  {{- end }}
  terminationGracePeriodSeconds: {{ add (int $config.drain_seconds) 15 }}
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
      resources: {{ toJson $resources }}
      securityContext:
        {{- include "triptych.securityContext" . | nindent 8 }}
      env:
        - {name: XDG_CACHE_HOME, value: /cache}
        - {name: TRIPTYCH_LOG_FILE, value: /proc/1/fd/2}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        - {name: RAY_worker_niceness, value: "0"}
        {{- if eq .pool.role "head" }}
        {{- /* The supervisor hands these to the replicas that need them. */}}
        {{- range $variable, $key := dict "TRIPTYCH_API_KEY" "api-key" "TRIPTYCH_ADMIN_KEY" "admin-key" "HF_TOKEN" "hf-token" }}
        - name: {{ $variable }}
          valueFrom:
            secretKeyRef:
              name: {{ include "triptych.secret" $.root }}
              key: {{ $key }}
              optional: {{ eq $key "hf-token" }}
        {{- end }}
        {{- end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
      {{- if eq .pool.role "head" }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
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
      livenessProbe:
        httpGet: {path: /api/healthz, port: 52365}
        initialDelaySeconds: 30
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 120  # Long enough for a fault-tolerant head to come back.
      {{- /* Ray ends its actors at SIGTERM. When a whole Ray cluster is replaced, this lets the
             Service move on and running requests finish. */}}
      lifecycle:
        preStop:
          exec: {command: [sleep, {{ add (int $config.drain_seconds) 5 | quote }}]}
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: model-cache, mountPath: /cache}
        {{- if $values.modelFolder.existingClaim }}
        - {name: models, mountPath: /models, readOnly: true}
        {{- end }}
        {{- if $certificate }}
        - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
  volumes:
    {{- if $certificate }}
    - name: tls
      secret: {secretName: {{ $certificate | quote }}}
    {{- end }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory | quote }}}
    - name: model-cache
      {{- with $values.modelCache.existingClaim }}
      persistentVolumeClaim: {claimName: {{ . | quote }}}
      {{- else }}
      emptyDir: {sizeLimit: {{ $values.modelCache.sizeLimit | quote }}}
      {{- end }}
    {{- with $values.modelFolder.existingClaim }}
    - name: models
      persistentVolumeClaim: {claimName: {{ . | quote }}, readOnly: true}
    {{- end }}
{{- end -}}
