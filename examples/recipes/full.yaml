name: AdamW
lr: 1e-4
weight_decay: 0.01
no_decay: true
layer_decay: 0.9
clip_norm: 1
schedule: linear
warmup_ratio: 0.1
