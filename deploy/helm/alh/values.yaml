image:
  repository: alh-light # build deploy/Dockerfile with --target light, and push it to your own registry
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret of yours, whose keys become environment variables: ALH_API_KEY, ALH_PROMETHEUS_TOKEN,
# ALH_ALERTMANAGER_URL, ALH_WEBHOOK_URL, ALH_SLACK_URL, ALH_GRAFANA_URL, ALH_GRAFANA_TOKEN, ALH_PROXY_KEY.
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

# Your engine with `alh watch --proxy` beside it in each pod, behind the Service RELEASE-alh-proxy. It needs Kubernetes 1.29.
sidecar:
  enabled: false
  engine: {} # its container: image, args, resources, a startupProbe and so on
  enginePort: 8000
  replicas: 1
  args: [] # further options of `alh watch`, such as --hot-prefixes=5
  drainSeconds: 600 # for the streams in flight when a pod is stopped
  storage: { size: 2Gi, className: "" }
  resources:
    requests: { cpu: 500m, memory: 1Gi }
  volumes: []
  nodeSelector: {}
  tolerations: []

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
