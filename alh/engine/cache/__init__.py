"""Which KV block holds what. Integers and lists only: the tensors are the runner's."""
