"""A user's own traffic: a file or folder is read as rows, and the rows are replayed as a plan."""
