{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sutler.labels" (list . .Values.dashboard.labels) | nindent 4 }}
data:
  sutler.json: | {{- .Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
