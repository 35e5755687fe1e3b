{{- if .Values.podMonitor.enabled }}
{{- if not .Values.podMonitor.podLabels }}{{ fail "set podMonitor.podLabels to the labels of the driver's controller pods" }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sutler.labels" (list . .Values.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml .Values.podMonitor.podLabels | nindent 6 }}
  podMetricsEndpoints:
    {{- range .Values.podMonitor.ports }}
    - port: {{ quote . }}
    {{- end }}
{{- end }}
