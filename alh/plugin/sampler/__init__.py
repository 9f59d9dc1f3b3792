"""The sampling kernel, and the patch that puts it into vLLM. The embedded engine draws with it too."""
