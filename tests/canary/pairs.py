from alh.canary import PAIR_NAMES, TWO_WINDOWS_MODEL_NAME

# To the embedded engine, the pair with two windows is `canary-window` again.
DISTINCT_PAIRS = [name for name in PAIR_NAMES if name != TWO_WINDOWS_MODEL_NAME]
