{{- with .Values.watch }}
{{- if .enabled }}
{{- $name := printf "%s-watch" (include "alh.name" $) }}
{{- $data := dict "persistentVolumeClaim" (dict "claimName" (.storage.existingClaim | default $name)) }}
{{- $args := prepend .args "--out=/data/watch" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "alh.labels" $ | nindent 4 }}
spec:
  # A watch locks its folder, and a second one would page twice.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "alh.selector" $ | nindent 6 }}
      app.kubernetes.io/component: watch
  template:
    metadata:
      labels: {{- include "alh.labels" $ | nindent 8 }}
        app.kubernetes.io/component: watch
    spec:
      {{- include "alh.pod" (dict "root" $ "command" "watch" "args" $args "resources" .resources "data" $data) | nindent 6 }}
{{- if not .storage.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- include "alh.labels" $ | nindent 4 }}
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ quote .storage.size }} }
{{- end }}
{{- end }}
{{- end }}
