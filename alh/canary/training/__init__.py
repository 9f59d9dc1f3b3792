"""How the shipped pairs are made. Needs torch, numpy and safetensors, and no more."""

import sys

from alh.errors import UsageError, require_libraries

# Here, since the two commands that use this package import torch before their `main` begins.
try:
    require_libraries(("torch", "safetensors"), "training or scoring a canary")
except UsageError as error:
    print(f"alh: {error}", file=sys.stderr)
    sys.exit(2)
