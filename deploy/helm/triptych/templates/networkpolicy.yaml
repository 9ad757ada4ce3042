{{- if .Values.networkPolicy.enabled -}}
{{- $config := include "triptych.config" . | fromYaml -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "triptych.name" . }}
  labels:
    {{- include "triptych.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "triptych.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "triptych.labels" . | nindent 14 }}
    - from: {{ toJson .Values.networkPolicy.operator }}
      ports: [{port: 8265}]
    - ports: [{port: {{ $config.http_port }}}, {port: {{ $config.grpc_port }}}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
