"""Wires a source of records, the store, the detector and the outlets into a monitor that runs for months."""
