"""Records real Linux transfers over an emulated path, with the kernel's socket state and counters as ground truth."""
