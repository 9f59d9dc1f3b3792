"""`--proxy`: passes real traffic on to one server, and makes a record of each request.

The relay has a thread and an event loop of its own. All that it shares with the watch is the `Tap`, on which it
never waits, so nothing that befalls the disk or the detector can hold up a request.
"""
