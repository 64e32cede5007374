"""The calls of ours that have neither a signature nor a stub to be checked against. docs/gpu.md lists them too."""

UNBOUND = set()
