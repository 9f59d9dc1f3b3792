# Selects the watch and, while it runs, the soak.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "alh.name" . }}
  labels: {{- include "alh.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "alh.selector" . | nindent 4 }}
  ports:
    - { name: metrics, port: 9464, targetPort: metrics }
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "alh.name" . }}
  labels: {{ merge (include "alh.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "alh.selector" . | nindent 6 }}
  endpoints:
    - { port: metrics, interval: {{ quote .Values.serviceMonitor.interval }} }
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "alh.name" . }}
  labels: {{ merge (include "alh.labels" . | fromYaml) .Values.prometheusRule.labels | toJson }}
spec:
  groups:
    {{- range (.Files.Get "files/rules.yml" | fromYaml).groups }}
    {{- if or $.Values.watch.enabled (ne .name "alh-watch") }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "alh.name" . }}-dashboard
  labels: {{ merge (include "alh.labels" . | fromYaml) .Values.dashboard.labels | toJson }}
data:
  alh.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
