{{/* The labels of every object, beneath any that the values add. Takes (list $ extraLabels). */}}
{{- define "sutler.labels" -}}
{{- $root := first . -}}
{{- merge (dict) (last .) (dict
  "app.kubernetes.io/name" $root.Chart.Name
  "app.kubernetes.io/instance" $root.Release.Name
  "app.kubernetes.io/managed-by" $root.Release.Service) | toYaml -}}
{{- end -}}

{{/* A role from rbac/, under this release's name. Takes (list $ role name). */}}
{{- define "sutler.role" -}}
{{- $root := index . 0 -}}
{{- $role := index . 1 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}
metadata:
  name: {{ index . 2 }}
  {{- if eq $role.kind "Role" }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "sutler.labels" (list $root dict) | nindent 4 }}
{{- /* The only object that a rule names is the policy ConfigMap. */}}
{{- range $role.rules }}
  {{- if .resourceNames }}{{ $_ := set . "resourceNames" (list $root.Values.policy.name) }}{{ end }}
{{- end }}
rules: {{- toYaml $role.rules | nindent 2 }}
{{- end -}}

{{/* Binds a role to the driver's service account, cluster-wide if the namespace is empty. Takes (list $ kind name namespace). */}}
{{- define "sutler.binding" -}}
{{- $root := index . 0 -}}
{{- $namespace := index . 3 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if $namespace }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ index . 2 }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "sutler.labels" (list $root dict) | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 1 }}
  name: {{ index . 2 }}
subjects:
  - kind: ServiceAccount
    name: {{ required "set serviceAccount to the service account of the driver's controller pods" $root.Values.serviceAccount | quote }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end -}}
