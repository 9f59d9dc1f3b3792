"""Text, YAML and paths as people write them, and files that appear whole or not at all."""
