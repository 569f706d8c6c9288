"""Any module or ONNX file, with raw tensors in and out. docs/tensors.md describes it."""
