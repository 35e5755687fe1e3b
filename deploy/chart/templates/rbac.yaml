{{- range $feature, $enabled := .Values.rbac }}
{{- if $enabled }}
{{- $name := printf "%s-%s" $.Release.Name $feature }}
{{- range $.Files.Get (printf "rbac/%s.yaml" $feature) | splitList "\n---" }}
{{- $role := fromYaml . }}
---
{{ include "sutler.role" (list $ $role $name) }}
---
{{ include "sutler.binding" (list $ $role.kind $name (eq $role.kind "Role" | ternary $.Release.Namespace "")) }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.secretNamespaces }}
{{- $name := printf "%s-secrets" .Release.Name }}
---
{{ include "sutler.role" (list $ (.Files.Get "rbac/secrets.yaml" | fromYaml) $name) }}
{{- range .Values.secretNamespaces }}
---
{{ include "sutler.binding" (list $ "ClusterRole" $name (required "secretNamespaces holds an empty name" .)) }}
{{- end }}
{{- end }}
