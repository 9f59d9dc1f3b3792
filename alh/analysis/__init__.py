"""The detector: records in, findings and coverage out. It has no clock, file or socket."""
