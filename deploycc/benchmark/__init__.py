"""`deploycc bench`: the source model at its best beside each backend, checked and then timed. See docs/bench.md."""

BASELINES = ("eager", "channels-last", "half", "compile-half", "compile", "cuda-graphs", "onnx")
