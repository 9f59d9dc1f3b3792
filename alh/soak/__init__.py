"""Wires a workload, a server, the store and the detector into one soak."""
