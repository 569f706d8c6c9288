"""Scripts that run an upstream framework, each in an environment of its own, and record what it finds."""
