# How MaX-DeepLab is calibrated unless options say otherwise. mask_rcnn.yaml explains the fields.
method: percentile
percentile: 99.999
min_channels: 16
keep_last_layers: true
fp16_headroom: 4
# In points of PQ.
max_drop_annotated: 1.0
# Against the FP32 model's own segments, every moved boundary pixel counts as a loss: maxdeeplab-tiny drops by 6 there
# while it loses nothing against annotations.
max_drop_unannotated: 8.0
