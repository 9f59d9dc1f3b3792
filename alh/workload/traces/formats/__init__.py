"""A reader for each format of trace. `recognise` tells them apart, and `read` runs the right one."""
