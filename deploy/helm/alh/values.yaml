image:
  repository: alh-light # build deploy/Dockerfile with --target light, and push it to your own registry
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret of yours, whose keys become environment variables: ALH_API_KEY, ALH_PROMETHEUS_TOKEN,
# ALH_ALERTMANAGER_URL, ALH_WEBHOOK_URL, ALH_SLACK_URL, ALH_GRAFANA_URL, ALH_GRAFANA_TOKEN.
existingSecret: ""

watch:
  enabled: true
  # The source, and any further options of `alh watch`. The chart sets --out, --listen and --run-name.
  args: ["--prometheus=http://prometheus-operated:9090"]
  # For baselines and open alerts. The claim outlasts `helm uninstall`.
  storage:
    size: 10Gi
    className: ""
    existingClaim: ""
  resources:
    requests: { cpu: 200m, memory: 1Gi }

soak:
  enabled: true
  url: "" # a server that may take load. The CronJob is suspended until this is set
  schedule: "0 2 * * *"
  hours: 1
  args: [] # further options of `alh soak`
  existingClaim: "" # keeps each night's folder. Without it there is only the verdict, in the pod's log
  shards: 1 # pods that share the load, up to 100. More than one need an existingClaim that is ReadWriteMany
  resources:
    requests: { cpu: "1", memory: 1Gi }

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects by.
serviceMonitor:
  enabled: true
  interval: 15s
  labels: {}
prometheusRule:
  enabled: true
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: true
  labels: { grafana_dashboard: "1" }

# For both pods: a request log, a workload file, a baseline run.
volumes: []
volumeMounts: []

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }
nodeSelector: {}
tolerations: []
