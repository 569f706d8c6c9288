# How this family is calibrated unless options say otherwise.
method: percentile
percentile: 99.999
# TensorRT has no fast INT8 kernels for narrower layers.
min_channels: 16
# The last layer of each head gives scores, coordinates or masks directly, and costs little.
keep_last_layers: true
# FP16 must hold this many times the largest value seen, since other images will give larger ones.
fp16_headroom: 4
# The mask AP that INT8 may lose, measured against annotations and against the FP32 model's detections.
max_drop_annotated: 1.0
max_drop_unannotated: 5.0
