"""Every family on small and large photos, batches, crowds and folders, beside its source model. See docs/bench.md."""
