"""The kernel benchmark. docs/kernels.md describes it."""
