"""The embedded engine: a small, real inference server that speaks vLLM's wire. See docs/engine.md."""
