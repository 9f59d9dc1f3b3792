{{- with .Values.sidecar }}
{{- if .enabled }}
{{- $name := printf "%s-proxy" (include "alh.name" $) }}
{{- $values := $.Values }}
{{- $_ := required "sidecar.engine needs the engine's container, with its image" .engine.image }}
apiVersion: apps/v1
kind: StatefulSet # so that each pod keeps a folder of its own
metadata:
  name: {{ $name }}
  labels: {{- include "alh.labels" $ | nindent 4 }}
spec:
  serviceName: {{ include "alh.name" $ }}
  replicas: {{ .replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "alh.selector" $ | nindent 6 }}
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels: {{- include "alh.labels" $ | nindent 8 }}
        app.kubernetes.io/component: proxy
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .drainSeconds 70 }}
      securityContext: {{ toJson (pick $values.podSecurityContext "fsGroup") }}
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- range .volumes }}
        - {{ toJson . }}
        {{- end }}
      # Such a container starts first and is stopped last, so the engine outlives the streams that alh waits for.
      initContainers:
        - {{ merge (dict "name" "engine" "restartPolicy" "Always") .engine | toJson }}
      containers:
        - name: alh
          image: "{{ $values.image.repository }}:{{ $values.image.tag | default $.Chart.AppVersion }}"
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            - watch
            - --url=http://127.0.0.1:{{ .enginePort }}
            - --proxy=0.0.0.0:8080
            - --proxy-drain={{ .drainSeconds }}s
            - --out=/data/proxy
            - --listen=0.0.0.0:9464
            - --run-name={{ $.Release.Namespace }}/$(POD_NAME)
            {{- range .args }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
          {{- with $values.existingSecret }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9464 }
          # Not alh's /healthz, which waits for the disk: a slow one must not take the pod out of service.
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
          lifecycle:
            preStop: { exec: { command: [sleep, "10"] } } # until the Service has stopped sending requests
          resources: {{ toJson .resources }}
          {{- $hardened := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
          securityContext: {{ merge $hardened (omit $values.podSecurityContext "fsGroup") | toJson }}
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .storage.size }} }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "alh.labels" $ | nindent 4 }}
spec:
  selector: {{- include "alh.selector" $ | nindent 4 }}
    app.kubernetes.io/component: proxy
  ports:
    - { name: http, port: 80, targetPort: http }
{{- end }}
{{- end }}
