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

{{/* `config.ec` as a `url` without Valkey's password, and that `password`, if it has one. Ray shows
     and stores a config, and many may read a RayService who may not read Secrets. */}}
{{- define "triptych.ec" -}}
{{- $url := dig "ec" "" .Values.config -}}
{{- $parts := "^((?i)valkeys?://)([^:/?#]*):([^/?#]+)@(.*)$" -}}
{{- if regexMatch $parts $url -}}
  {{- $bare := regexReplaceAll $parts $url "${1}${2}@${4}" | replace "://@" "://" -}}
  {{- /* urlParse undoes the escapes of a fragment, but fails on a % that starts none. */ -}}
  {{- $escaped := regexReplaceAll $parts $url "${3}" | replace "%" "%25" -}}
  {{- $escaped = regexReplaceAll "%25([[:xdigit:]]{2})" $escaped "%${1}" -}}
  {{- toJson (dict "url" $bare "password" (urlParse (print "#" $escaped)).fragment) -}}
{{- else -}}
  {{- toJson (dict "url" $url) -}}
{{- end -}}
{{- end -}}

{{/* The claim that holds `state`, if any. */}}
{{- define "triptych.stateClaim" -}}
{{- $state := .Values.state | default dict -}}
{{- if gt (len (compact (list $state.existingClaim $state.storageClass $state.url))) 1 -}}
  {{- fail "state: set only one of existingClaim, storageClass and url" -}}
{{- else if $state.storageClass -}}
  {{- include "triptych.name" . }}-state
{{- else -}}
  {{- $state.existingClaim | default "" -}}
{{- end -}}
{{- end -}}

{{/* Some pools, each with its role, and with the replicas that it starts with. Takes pools, their
     path in the values, and their model's engine. */}}
{{- define "triptych.completePools" -}}
{{- $pools := dict -}}
{{- $roles := list -}}
{{- range $name, $values := .pools -}}
  {{- if not (kindIs "invalid" $values) -}}
    {{- $pool := merge (deepCopy $values) (dict "role" $name) -}}
    {{- if not (has $pool.role (list "gateway" "store" "encoder" "prefill" "decode" "lm")) -}}
      {{- fail (printf "%s.%s.role: this key is required" $.path $name) -}}
    {{- end -}}
    {{- $fixed := and (hasKey $pool "replicas") (ne (toString $pool.replicas) "auto") -}}
    {{- $_ := set $pool "first" (int (ternary $pool.replicas (dig "minReplicas" 1 $pool) $fixed)) -}}
    {{- $engine := $pool.engine | default $.engine -}}
    {{- $onVllm := and (has $pool.role (list "prefill" "decode" "lm")) (eq $engine "vllm") -}}
    {{- if and $onVllm (or (ne $pool.role "lm") (eq (dig "device" "" $pool) "neuron")) -}}
      {{- fail (printf "%s.%s: the vllm engine runs only in the lm role, and not on Neuron" $.path $name) -}}
    {{- end -}}
    {{- $_ := set $pool "onVllm" $onVllm -}}
    {{- /* vLLM's image is a CUDA build. */ -}}
    {{- $wantsGpu := or $onVllm (get (($pool.resources).limits | default dict) "nvidia.com/gpu") -}}
    {{- $computes := not (has $pool.role (list "gateway" "store")) -}}
    {{- if or (eq (dig "device" "" $pool) "cuda") (and $computes $wantsGpu (not $pool.device)) -}}
      {{- $_ := set $pool "device" "gpu" -}}
    {{- end -}}
    {{- /* Neuron's SDK and vLLM spread a model by themselves. Other ranks are a process each. */ -}}
    {{- $degree := int (dig "tensorParallel" 1 $pool) -}}
    {{- $_ := set $pool "ranks" (ternary 1 $degree (or $onVllm (eq (dig "device" "cpu" $pool) "neuron"))) -}}
    {{- $_ := set $pools $name $pool -}}
    {{- $roles = append $roles $pool.role -}}
  {{- end -}}
{{- end -}}
{{- if ne (has "prefill" $roles) (has "decode" $roles) -}}
  {{- fail (printf "%s: prefill and decode pools need each other; the lm role does both" .path) -}}
{{- end -}}
{{- range $name, $pool := $pools -}}
  {{- with $pool.podsOf -}}
    {{- $host := get $pools . | default dict -}}
    {{- if or (not $host) $host.podsOf (ne (toJson (pick $host "device" "tensorParallel")) (toJson (pick $pool "device" "tensorParallel"))) -}}
      {{- fail (printf "%s.%s.podsOf: name a pool with pods of its own, and the same device and tensorParallel" $.path $name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toYaml $pools -}}
{{- end -}}

{{/* The top level's pools. A store that no model uses is marked `unused`. */}}
{{- define "triptych.pools" -}}
{{- $pools := include "triptych.completePools" (dict "pools" .Values.pools "path" "pools" "engine" (dig "engine" "triptych" .Values.config)) | fromYaml -}}
{{- $roles := list -}}
{{- $encodes := false -}}
{{- range $name, $pool := $pools -}}
  {{- if or $.Values.model (has $pool.role (list "gateway" "store")) -}}
    {{- $roles = append $roles $pool.role -}}
    {{- $encodes = or $encodes (eq $pool.role "encoder") (dig "withEncoder" false $pool) -}}
  {{- else -}}
    {{- $_ := unset $pools $name -}}
  {{- end -}}
{{- end -}}
{{- if not (or .Values.model .Values.models) -}}
  {{- fail "model: name a model, or list some under models" -}}
{{- end -}}
{{- if not (has "gateway" $roles) -}}
  {{- fail "pools: a gateway pool is required" -}}
{{- end -}}
{{- $generates := or (has "lm" $roles) (has "prefill" $roles) -}}
{{- if and .Values.model (not (or $generates $encodes)) -}}
  {{- fail "pools: no pool generates; add an lm pool, or prefill and decode" -}}
{{- end -}}
{{- $stores := and $encodes $generates -}}
{{- range .Values.models -}}
  {{- $own := list -}}
  {{- range include "triptych.modelPools" (dict "root" $ "entry" .) | fromYaml -}}
    {{- $own = concat $own (list .role) (ternary (list "encoder") list (dig "withEncoder" false .)) -}}
  {{- end -}}
  {{- $stores = or $stores (and (has "encoder" $own) (or (has "lm" $own) (has "prefill" $own))) -}}
{{- end -}}
{{- /* An unused store keeps its worker group, with no pods, so that using it later causes no swap. */ -}}
{{- if or (ne (dig "ec" "store://" .Values.config) "store://") (not (or $stores .Values.models)) -}}
  {{- with $pools.store -}}
    {{- $_ := set . "unused" true -}}
    {{- $_ := set . "first" 0 -}}
  {{- end -}}
{{- else if and $stores (not (has "store" $roles)) -}}
  {{- fail "pools: a store pool is required, unless config.ec names another connector" -}}
{{- end -}}
{{- toYaml $pools -}}
{{- end -}}

{{/* The pools of one entry of `models`. Takes root and entry. */}}
{{- define "triptych.modelPools" -}}
{{- $engine := (.entry.config).engine | default (dig "engine" "triptych" .root.Values.config) -}}
{{- include "triptych.completePools" (dict "pools" .entry.pools "path" (printf "models.%s.pools" .entry.key) "engine" $engine) -}}
{{- end -}}

{{/* The worker groups, each with a name, a pool and its model's key. Those of `models` come last and
     in order, since KubeRay adds a group to a running cluster only at the end of the list. */}}
{{- define "triptych.groups" -}}
{{- $groups := list -}}
{{- range $name, $pool := include "triptych.pools" . | fromYaml -}}
  {{- $groups = append $groups (dict "name" $name "pool" $pool "key" "") -}}
{{- end -}}
{{- range $entry := .Values.models -}}
  {{- range $name, $pool := include "triptych.modelPools" (dict "root" $ "entry" $entry) | fromYaml -}}
    {{- $_ := set $pool "first" (ternary $pool.first 0 (dig "enabled" true $entry)) -}}
    {{- $groups = append $groups (dict "name" (printf "%s-%s" $entry.key $name) "pool" $pool "key" $entry.key) -}}
  {{- end -}}
{{- end -}}
{{- $own := list -}}
{{- $names := list -}}
{{- range $groups -}}
  {{- if has .name $names -}}
    {{- fail (printf "models: two pools would both have the worker group %s; change a key" .name) -}}
  {{- end -}}
  {{- $names = append $names .name -}}
  {{- $own = ternary $own (append $own .) (hasKey .pool "podsOf") -}}
{{- end -}}
{{- toYaml $own -}}
{{- end -}}

{{/* Pools as the config has them. Takes pools, and the prefix of their groups' names. Each asks for
     the one resource that only its own pods have. */}}
{{- define "triptych.configPools" -}}
{{- $pools := dict -}}
{{- range $name, $values := .pools -}}
  {{- $pool := dict "resources" (dict (printf "pool-%s%s" $.prefix ($values.podsOf | default $name)) 1) -}}
  {{- range $key, $value := pick $values "role" "device" "replicas" "minReplicas" "maxReplicas" "withEncoder" "tensorParallel" "threads" "kvCacheMb" "scaling" "engine" "enginePython" "engineArgs" -}}
    {{- $_ := set $pool (snakecase $key) $value -}}
  {{- end -}}
  {{- if not $values.unused -}}
    {{- $_ := set $pools $name $pool -}}
  {{- end -}}
{{- end -}}
{{- toYaml $pools -}}
{{- end -}}

{{/* Tenants as the config has them. One that is null is dropped. */}}
{{- define "triptych.configTenants" -}}
{{- $tenants := dict -}}
{{- range $name, $values := .Values.tenants -}}
  {{- if not (kindIs "invalid" $values) -}}
    {{- if not $.Values.secrets.tenantKeys -}}
      {{- fail "secrets.tenantKeys: name the Secret that holds the tenants' keys" -}}
    {{- end -}}
    {{- $limits := dict -}}
    {{- range $key, $value := $values.limits -}}
      {{- $_ := set $limits (snakecase $key) $value -}}
    {{- end -}}
    {{- $tenant := dict "keys_file" (printf "/tenant-keys/%s" $name) "limits" $limits -}}
    {{- range $key, $value := omit $values "limits" -}}
      {{- $_ := set $tenant (snakecase $key) $value -}}
    {{- end -}}
    {{- $_ := set $tenants $name $tenant -}}
  {{- end -}}
{{- end -}}
{{- toYaml $tenants -}}
{{- end -}}

{{/* Triptych's config. */}}
{{- define "triptych.config" -}}
{{- $pools := include "triptych.configPools" (dict "pools" (include "triptych.pools" . | fromYaml) "prefix" "") | fromYaml -}}
{{- $models := dict -}}
{{- range .Values.models -}}
  {{- if dig "enabled" true . -}}
    {{- $given := dict "pools" (include "triptych.modelPools" (dict "root" $ "entry" .) | fromYaml) "prefix" (printf "%s-" .key) -}}
    {{- $own := dict "model" .model "pools" (include "triptych.configPools" $given | fromYaml) -}}
    {{- $_ := set $models .key (mergeOverwrite (deepCopy (.config | default dict)) $own) -}}
  {{- end -}}
{{- end -}}
{{- $defaults := dict "host" "0.0.0.0" "grpc_port" 50051 "http_port" 8000 "notice_seconds" 15 "drain_seconds" 30 -}}
{{- $_ := set $defaults "cluster_name" (printf "%s.%s" .Release.Namespace .Release.Name) -}}
{{- $ours := dict "version" 1 "pools" $pools -}}
{{- $tenants := include "triptych.configTenants" . | fromYaml -}}
{{- $ec := include "triptych.ec" . | fromJson -}}
{{- range $key, $value := dict "model" .Values.model "models" $models "tenants" $tenants "ec" $ec.url -}}
  {{- if $value -}}
    {{- $_ := set $ours $key $value -}}
  {{- end -}}
{{- end -}}
{{- if .Values.tls.existingSecret -}}
  {{- $_ := set $ours "tls" (dict "cert" "/tls/tls.crt" "key" "/tls/tls.key") -}}
{{- end -}}
{{- /* The parentheses allow for `--reuse-values` from a chart that had no such value. */ -}}
{{- if (.Values.clusterTls).existingSecret -}}
  {{- $_ := set $ours "cluster_tls" (dict "ca" "/cluster-tls/ca.crt" "cert" "/cluster-tls/tls.crt" "key" "/cluster-tls/tls.key") -}}
{{- end -}}
{{- if include "triptych.stateClaim" . -}}
  {{- $_ := set $ours "state" "/state" -}}
{{- else if (.Values.state).url -}}
  {{- $_ := set $ours "state" .Values.state.url -}}
{{- end -}}
{{- toYaml (mergeOverwrite $defaults (deepCopy .Values.config) $ours) -}}
{{- end -}}
