# How a model is calibrated unless options say otherwise. docs/precision.md gives the measurements.
default:
  method: percentile
  percentile: 99.999
  # TensorRT has no fast INT8 kernels for narrower layers.
  min_channels: 16
  # The last layer of each head gives scores, coordinates or masks directly, and costs little.
  keep_last_layers: true
  # FP16 must hold this many times the largest value seen, since other images will give larger ones.
  fp16_headroom: 4
  # The AP or PQ that INT8 may lose, measured against annotations and against the FP32 model's detections.
  max_drop_annotated: 1.0
  max_drop_unannotated: 5.0

# A family lists only what differs.
max_deeplab:
  # Against the FP32 model's own segments, every moved boundary pixel counts as a loss: maxdeeplab-tiny drops by 6 there
  # while it loses nothing against annotations.
  max_drop_unannotated: 8.0

tensors:
  # The worst output's error against FP32, in percent. `verify` allows twice this.
  max_drop_unannotated: 10.0
