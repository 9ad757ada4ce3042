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
    {{- if .Values.serviceMonitor.usage }}
    - port: http
      path: /admin/metrics
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "triptych.secret" . }}, key: admin-key}
      {{- if .Values.tls.existingSecret }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
    {{- end }}
{{- end }}
