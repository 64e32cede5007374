"""The calls of ours that have neither a signature nor a stub to be checked against. docs/gpu.md lists them too."""

UNBOUND = {
    "cupy.cuda.MemoryPointer.__init__",
    "cupy.cuda.UnownedMemory.__init__",
    "cupy.cuda.set_allocator",
    "cupy.ndarray.__init__",
    "cupy.ndarray.astype",
    "cupy.ndarray.set",
    "cupy.ndarray.sum",
}
