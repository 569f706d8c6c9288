"""Hand a bundle's engine to an inference server."""
