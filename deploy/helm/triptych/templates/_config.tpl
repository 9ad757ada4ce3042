{{/* Short enough that KubeRay's names for pods and Services fit. */}}
{{- define "triptych.name" -}}
{{- $name := ternary .Release.Name (printf "%s-triptych" .Release.Name) (contains "triptych" .Release.Name) -}}
{{- $name | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{/* No version among these, since a change to a pod's labels makes a new Ray cluster. */}}
{{- define "triptych.labels" -}}
triptych/release: {{ .Release.Name | quote }}
{{- end -}}

{{- define "triptych.secret" -}}
{{- .Values.secrets.existingSecret | default (include "triptych.name" .) -}}
{{- end -}}

{{/* The pools that run, each with its role, and with the replicas that it starts with. */}}
{{- define "triptych.pools" -}}
{{- $pools := dict -}}
{{- $roles := list -}}
{{- $encodes := false -}}
{{- range $name, $values := .Values.pools -}}
  {{- if not (kindIs "invalid" $values) -}}
    {{- $pool := merge (deepCopy $values) (dict "role" $name) -}}
    {{- if not (has $pool.role (list "gateway" "store" "encoder" "prefill" "decode" "lm")) -}}
      {{- fail (printf "pools.%s.role: this key is required" $name) -}}
    {{- end -}}
    {{- $fixed := and (hasKey $pool "replicas") (ne (toString $pool.replicas) "auto") -}}
    {{- $_ := set $pool "first" (int (ternary $pool.replicas (dig "minReplicas" 1 $pool) $fixed)) -}}
    {{- /* Neuron's SDK spreads a model from within one process. Other ranks are one each. */ -}}
    {{- $degree := int (dig "tensorParallel" 1 $pool) -}}
    {{- $_ := set $pool "ranks" (ternary 1 $degree (eq (dig "device" "cpu" $pool) "neuron")) -}}
    {{- $_ := set $pools $name $pool -}}
    {{- $roles = append $roles $pool.role -}}
    {{- $encodes = or $encodes (eq $pool.role "encoder") (dig "withEncoder" false $pool) -}}
  {{- end -}}
{{- end -}}
{{- if not (has "gateway" $roles) -}}
  {{- fail "pools: a gateway pool is required" -}}
{{- end -}}
{{- if ne (has "prefill" $roles) (has "decode" $roles) -}}
  {{- fail "pools: prefill and decode pools need each other; the lm role does both" -}}
{{- end -}}
{{- $generates := or (has "lm" $roles) (has "prefill" $roles) -}}
{{- if not (or $generates $encodes) -}}
  {{- fail "pools: no pool generates; add an lm pool, or prefill and decode" -}}
{{- end -}}
{{- if not (and $encodes $generates (eq (dig "ec" "store://" .Values.config) "store://")) -}}
  {{- $_ := unset $pools "store" -}}
{{- else if not (has "store" $roles) -}}
  {{- fail "pools: a store pool is required, unless config.ec names another connector" -}}
{{- end -}}
{{- toYaml $pools -}}
{{- end -}}

{{/* Triptych's config. Each pool asks for the one resource that only its own pods have. */}}
{{- define "triptych.config" -}}
{{- $pools := dict -}}
{{- range $name, $values := include "triptych.pools" . | fromYaml -}}
  {{- $pool := dict "resources" (dict (printf "pool-%s" $name) 1) -}}
  {{- range $key, $value := pick $values "role" "device" "replicas" "minReplicas" "maxReplicas" "withEncoder" "tensorParallel" "threads" "kvCacheMb" "scaling" -}}
    {{- $_ := set $pool (snakecase $key) $value -}}
  {{- end -}}
  {{- $_ := set $pools $name $pool -}}
{{- end -}}
{{- $defaults := dict "host" "0.0.0.0" "grpc_port" 50051 "http_port" 8000 "drain_seconds" 30 -}}
{{- $ours := dict "version" 1 "model" .Values.model "pools" $pools -}}
{{- if .Values.tls.existingSecret -}}
  {{- $_ := set $ours "tls" (dict "cert" "/tls/tls.crt" "key" "/tls/tls.key") -}}
{{- end -}}
{{- /* The parentheses allow for `--reuse-values` from a chart that had no such value. */ -}}
{{- if (.Values.clusterTls).existingSecret -}}
  {{- $_ := set $ours "cluster_tls" (dict "ca" "/cluster-tls/ca.crt" "cert" "/cluster-tls/tls.crt" "key" "/cluster-tls/tls.key") -}}
{{- end -}}
{{- toYaml (mergeOverwrite $defaults (deepCopy .Values.config) $ours) -}}
{{- end -}}
