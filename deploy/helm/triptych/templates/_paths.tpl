{{/* The HTTP paths that the Ingress and the HTTPRoute pass, each with all below it. So does "/"
     alone. That leaves out /metrics, which needs no key. A rule against that one path would not do,
     since a proxy may not take /%6detrics for it, and the gateway does. */}}
{{- define "triptych.publicPaths" -}}
- /v1
- /v2
- /tokenize
- /detokenize
- /tokenizer_info
- /encode
- /rerank
- /score
- /health
- /version
- /openapi.json
- /page
- /preview
- /admin
{{- end -}}
