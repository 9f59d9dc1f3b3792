{{- with .Values.soak }}
{{- if .enabled }}
{{- $shards := int .shards }}
{{- if or (lt $shards 1) (gt $shards 100) }}{{ fail "soak.shards must be from 1 to 100" }}{{ end }}
{{- $sharded := gt $shards 1 }}
{{- if and $sharded (not .existingClaim) }}
{{- fail "soak.shards needs soak.existingClaim: a ReadWriteMany volume, on which shards resume and are merged" }}
{{- end }}
{{- $args := list "--json" (printf "--hours=%v" .hours) }}
{{- if not $sharded }}{{ $args = prepend $args "--out=/data/$(POD_NAME)" }}{{ end }}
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
      {{- if $sharded }}
      completionMode: Indexed
      completions: {{ $shards }}
      parallelism: {{ $shards }}
      backoffLimit: {{ mul $shards 3 }} # a new pod resumes its shard, so a retry hides nothing
      podFailurePolicy:
        rules:
          - { action: Ignore, onPodConditions: [{ type: DisruptionTarget, status: "True" }] }
          - { action: FailJob, onExitCodes: { operator: In, values: [1, 2, 3] } } # alh's verdicts and usage errors
      {{- else }}
      backoffLimit: 0 # a failure is the verdict, and a retry could hide it
      {{- end }}
      activeDeadlineSeconds: {{ mulf (addf .hours 2) 3600 | int }}
      template:
        metadata:
          labels: {{- include "alh.labels" $ | nindent 12 }}
            app.kubernetes.io/component: soak
        spec:
          restartPolicy: Never
          {{- include "alh.pod" (dict "root" $ "command" "soak" "args" (concat $args .args) "resources" .resources "data" $data "shards" (ternary $shards 0 $sharded)) | nindent 10 }}
{{- end }}
{{- end }}
