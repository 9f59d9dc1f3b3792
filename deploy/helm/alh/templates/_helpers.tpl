{{/* Short enough for "-soak" to fit in the 52 characters of a CronJob's name. */}}
{{- define "alh.name" -}}
{{ ternary .Release.Name (printf "%s-alh" .Release.Name) (contains "alh" .Release.Name) | trunc 46 | trimSuffix "-" }}
{{- end }}

{{- define "alh.selector" -}}
app.kubernetes.io/name: alh
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "alh.labels" -}}
{{ include "alh.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What the two pods share. Takes root, command, args, resources, data (a volume's source) and perhaps shards. */}}
{{- define "alh.pod" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: 60 # for the last alerts and the report
securityContext: {{ toJson $values.podSecurityContext }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
volumes:
  - {{ merge (dict "name" "data") .data | toJson }}
  - { name: tmp, emptyDir: {} }
  {{- range $values.volumes }}
  - {{ toJson . }}
  {{- end }}
containers:
  - name: {{ .command }}
    image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
    imagePullPolicy: {{ $values.image.pullPolicy }}
    {{- if .shards }}
    command: [sh, -c, {{ .root.Files.Get "files/shard.sh" | toJson }}, shard.sh]
    {{- end }}
    args:
      - {{ .command }}
      - --listen=0.0.0.0:9464
      - --run-name={{ .root.Release.Namespace }}/{{ .root.Release.Name }}/{{ .command }}{{ if .shards }}/$(SHARD){{ end }}
      {{- range .args }}
      - {{ quote . }}
      {{- end }}
    env:
      - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
      {{- if .shards }}
      - { name: JOB_NAME, valueFrom: { fieldRef: { fieldPath: "metadata.labels['job-name']" } } }
      - name: SHARD
        valueFrom: { fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" } }
      - { name: SHARDS, value: {{ quote .shards }} }
      - { name: FOLDER, value: /data/$(JOB_NAME) }
      {{- end }}
    {{- with $values.existingSecret }}
    envFrom:
      - secretRef: { name: {{ quote . }} }
    {{- end }}
    ports:
      - { name: metrics, containerPort: 9464 }
    {{- if eq .command "watch" }}
    readinessProbe:
      httpGet: { path: /healthz, port: metrics }
      timeoutSeconds: 10
    livenessProbe:
      httpGet: { path: /healthz, port: metrics }
      timeoutSeconds: 10
      periodSeconds: 30
      failureThreshold: 10
    {{- end }}
    resources: {{ toJson .resources }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: { drop: [ALL] }
    volumeMounts:
      - { name: data, mountPath: /data }
      - { name: tmp, mountPath: /tmp }
      {{- range $values.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
{{- end }}
