# Every GPU of one machine, up to eight:  raygrad fit configs/gpu_node.yaml
seed_everything: 0
model:
  class_path: raygrad.demo.gpt.GPT
  init_args: {layers: 12, width: 768, heads: 12, context: 512}
data:
  class_path: raygrad.demo.text.PythonSource
  init_args: {batch_size: 16, context: 512}
optimizer:
  class_path: AdamW
  init_args: {lr: 3e-4, betas: [0.9, 0.95], weight_decay: 0.1}
lr_scheduler:
  class_path: CosineAnnealingLR
  init_args: {T_max: 10}  # in epochs
trainer:
  max_epochs: 10
  precision: bf16-mixed
  gradient_clip_val: 1.0
  enable_checkpointing: false
launch:
  num_workers: [1, 8]
  use_gpu: true
  max_failures: 1
