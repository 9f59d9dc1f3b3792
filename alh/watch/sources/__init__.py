"""Where a watch's records come from: replicas' metrics, a Prometheus, or a request log."""
