{{- $routes := .Values.routes | default dict }}
{{- $config := include "triptych.config" . | fromYaml }}
{{- if and $routes.host (eq $routes.host ($routes.grpcHost | default "")) }}
{{- fail "routes.grpcHost: gRPC needs a host of its own" }}
{{- end }}
{{- range $port, $host := dict "http" $routes.host "grpc" $routes.grpcHost }}
{{- if $host }}
{{- if not $routes.parentRefs }}
{{- fail "routes.parentRefs: name the Gateway that serves these routes" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ upper $port }}Route
metadata:
  name: {{ include "triptych.name" $ }}
  labels:
    {{- include "triptych.labels" $ | nindent 4 }}
spec:
  parentRefs: {{ toJson $routes.parentRefs }}
  hostnames: [{{ $host | quote }}]
  {{- $backend := dict "name" (include "triptych.name" $) "port" (get $config (printf "%s_port" $port)) }}
  rules:
    {{- if eq $port "grpc" }}
    - backendRefs: [{{ toJson $backend }}]
    {{- else }}
    {{- $matches := list (dict "path" (dict "type" "Exact" "value" "/")) }}
    {{- range include "triptych.publicPaths" $ | fromYamlArray }}
    {{- $matches = append $matches (dict "path" (dict "type" "PathPrefix" "value" .)) }}
    {{- end }}
    {{- /* Before its version 1.2, Gateway API allows eight matches in a rule. */}}
    {{- range chunk 8 $matches }}
    - matches: {{ toJson . }}
      backendRefs: [{{ toJson $backend }}]
      timeouts: {request: 0s}  # None, since the gateway has its own. A proxy's default cuts streams.
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
