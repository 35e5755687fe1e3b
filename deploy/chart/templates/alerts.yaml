{{- if .Values.alerts.enabled }}
{{- $selector := .Values.alerts.selector | default (printf "namespace=%q" .Release.Namespace) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sutler.labels" (list . .Values.alerts.labels) | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | replace "job=~\".+\"" $selector | fromYaml | toYaml | nindent 2 }}
{{- end }}
