{{- $config := include "triptych.config" . | fromYaml -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "triptych.name" . }}
  labels:
    {{- include "triptych.labels" . | nindent 4 }}
    triptych/role: gateway
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "triptych.labels" . | nindent 4 }}
    triptych/role: gateway
  ports:
    - {name: http, port: {{ $config.http_port }}, targetPort: http}
    - {name: grpc, port: {{ $config.grpc_port }}, targetPort: grpc{{ if not $config.tls }}, appProtocol: kubernetes.io/h2c{{ end }}}
