"""Short controlled experiments on a live server, a file each. Each says pass, fail, or why it could not check."""
