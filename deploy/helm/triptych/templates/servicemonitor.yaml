{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "triptych.name" . }}
  labels:
    {{- include "triptych.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "triptych.labels" . | nindent 6 }}
      triptych/role: gateway
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.tls.existingSecret }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true}  # Prometheus calls pods by address, and sends no key.
      {{- end }}
{{- end }}
