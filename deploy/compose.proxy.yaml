# Laid over compose.yaml, this makes the watch a proxy beside the server. Point clients at port 8080.
services:
  alh:
    command:
      - watch
      - --url=${WATCH_URL:-http://host.docker.internal:8000}
      - --proxy=0.0.0.0:8080
      - --out=/data/proxy
      - --listen=0.0.0.0:9464
    ports: ["127.0.0.1:8080:8080"]
    stop_grace_period: 11m # ten for the streams in flight
    environment:
      ALH_PROXY_KEY:
