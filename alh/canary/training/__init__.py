"""How the shipped pairs are made. Needs torch, numpy and safetensors, and no more."""
