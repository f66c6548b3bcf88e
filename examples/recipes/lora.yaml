name: AdamW
lr: 3e-4
loraplus_lr_ratio: 16
weight_decay: 0
clip_norm: 1
schedule: linear
warmup_ratio: 0.1
