"""What the kernel shares with the embedded engine's plain-torch draw, so that both pick the same tokens."""

TILE_TOKENS = 1024

# SplitMix64 (Steele, Lea and Flood, 2014), with its constants as signed integers.
STREAM_STEP = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
