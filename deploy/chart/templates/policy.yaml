{{- if .Values.policy.create }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Values.policy.name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sutler.labels" (list . dict) | nindent 4 }}
data:
  policy.yaml: |
    {{- dict "plugins" .Values.policy.plugins | toYaml | nindent 4 }}
{{- with .Values.policy.modules }}
binaryData:
  {{- range $file, $module := . }}
  {{ quote $file }}: {{ nospace $module | quote }}
  {{- end }}
{{- end }}
{{- end }}
