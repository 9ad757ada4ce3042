{{- if .Values.disruptionBudget.enabled }}
{{- range include "triptych.groups" . | fromYamlArray }}
{{- $name := .name }}
{{- $pool := .pool }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "triptych.name" $ }}-{{ $name }}
  labels:
    {{- include "triptych.labels" $ | nindent 4 }}
spec:
  # maxUnavailable would need an owner with a scale subresource, which a RayCluster lacks.
  minAvailable: {{ max 0 (sub (int $pool.first) 1) }}
  selector:
    matchLabels:
      {{- include "triptych.labels" $ | nindent 6 }}
      triptych/pool: {{ $name | quote }}
{{- end }}
{{- end }}
