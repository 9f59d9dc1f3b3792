# alh watch beside one server, with Prometheus, Alertmanager and Grafana. docs/deploy.md has the steps.
# Ports are published on loopback only: nothing here but Grafana asks for a password.
name: alh

x-alh: &alh
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]
  volumes: ["alh:/data"]
  stop_grace_period: 1m # for the last alerts and the report
  environment:
    ALH_ALERTMANAGER_URL: http://alertmanager:9093
    # These are passed on from your shell, or from deploy/.env, where they are set.
    ALH_API_KEY:
    ALH_GRAFANA_TOKEN:
    ALH_GRAFANA_URL:
    ALH_SLACK_URL:
    ALH_WEBHOOK_URL:

services:
  alh:
    <<: *alh
    build: { context: .., dockerfile: deploy/Dockerfile, target: light }
    command:
      - watch
      - --url=${WATCH_URL:-http://host.docker.internal:8000}
      - --out=/data/watch
      - --listen=0.0.0.0:9464
    extra_hosts: ["host.docker.internal:host-gateway"]
    restart: unless-stopped

  # Something to look at without a server: a soak of the embedded engine with a real bug switched on.
  demo:
    <<: *alh
    build: { context: .., dockerfile: deploy/Dockerfile, target: full }
    profiles: [demo]
    command: [soak, --fault=stale-lookahead, --duration=10m, --run-name=demo, "--listen=0.0.0.0:9464"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/alh.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/alh.yml:ro
      - ../dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  alh:
  prometheus:
  alertmanager:
  grafana:
