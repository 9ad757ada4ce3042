{{- with (include "triptych.ec" . | fromJson).password -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "triptych.name" $ }}-ec
  labels:
    {{- include "triptych.labels" $ | nindent 4 }}
data:
  password: {{ b64enc . | quote }}
{{- end }}
