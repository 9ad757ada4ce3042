{{- $ingress := .Values.ingress | default dict }}
{{- $config := include "triptych.config" . | fromYaml }}
{{- if and $ingress.host (eq $ingress.host ($ingress.grpcHost | default "")) }}
{{- fail "ingress.grpcHost: gRPC needs a host of its own" }}
{{- end }}
{{- /* A reply that is not streamed is silent until it ends. The gateway's own timeout comes first. */}}
{{- $seconds := add (int (dig "limits" "request_seconds" 3600 $config)) 10 | toString }}
{{- range $port, $host := dict "http" $ingress.host "grpc" $ingress.grpcHost }}
{{- if $host }}
{{- /* The gateway bounds bodies itself, and refuses a bad key before it reads one. */}}
{{- $settings := dict "proxy-body-size" "0" "proxy-request-buffering" "off" "proxy-buffering" "off" "proxy-read-timeout" $seconds "proxy-send-timeout" $seconds }}
{{- $_ := set $settings "backend-protocol" (printf "%s%s" (upper $port) (ternary "S" "" (hasKey $config "tls"))) }}
{{- $annotations := dict }}
{{- range $key, $value := $settings }}
{{- $_ := set $annotations (printf "nginx.ingress.kubernetes.io/%s" $key) $value }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "triptych.name" $ }}-{{ $port }}
  labels:
    {{- include "triptych.labels" $ | nindent 4 }}
  annotations: {{ mergeOverwrite $annotations ($ingress.annotations | default dict) | toJson }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ $host | quote }}], secretName: {{ . | quote }}}
  {{- end }}
  rules:
    - host: {{ $host | quote }}
      http:
        {{- $backend := dict "service" (dict "name" (include "triptych.name" $) "port" (dict "name" $port)) }}
        paths:
          - {path: /, pathType: {{ ternary "Exact" "Prefix" (eq $port "http") }}, backend: {{ toJson $backend }}}
          {{- if eq $port "http" }}
          {{- range include "triptych.publicPaths" $ | fromYamlArray }}
          {{- /* ingress-nginx refuses a Prefix that has a dot. */}}
          - {path: {{ . }}, pathType: {{ ternary "ImplementationSpecific" "Prefix" (contains "." .) }}, backend: {{ toJson $backend }}}
          {{- end }}
          {{- end }}
{{- end }}
{{- end }}
