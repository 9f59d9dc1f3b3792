{{- with .Values.soak }}
{{- if .enabled }}
{{- $args := list "--out=/data/$(POD_NAME)" "--json" (printf "--hours=%v" .hours) }}
{{- if .url }}{{ $args = append $args (printf "--url=%s" .url) }}{{ end }}
{{- $data := dict "emptyDir" dict }}
{{- with .existingClaim }}{{ $data = dict "persistentVolumeClaim" (dict "claimName" .) }}{{ end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "alh.name" $ }}-soak
  labels: {{- include "alh.labels" $ | nindent 4 }}
spec:
  schedule: {{ quote .schedule }}
  suspend: {{ not .url }}
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600 # a missed night is not made up for by day
  jobTemplate:
    spec:
      backoffLimit: 0 # a failure is the verdict, and a retry could hide it
      activeDeadlineSeconds: {{ mulf (addf .hours 2) 3600 | int }}
      template:
        metadata:
          labels: {{- include "alh.labels" $ | nindent 12 }}
            app.kubernetes.io/component: soak
        spec:
          restartPolicy: Never
          {{- include "alh.pod" (dict "root" $ "command" "soak" "args" (concat $args .args) "resources" .resources "data" $data) | nindent 10 }}
{{- end }}
{{- end }}
