"""The HTTP side: vLLM's routes, bodies and metrics."""
