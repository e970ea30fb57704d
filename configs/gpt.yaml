# A small GPT on two CPU workers of a laptop:  raygrad fit configs/gpt.yaml
seed_everything: 0
model:
  class_path: raygrad.demo.gpt.GPT
  init_args:
    layers: 4
    width: 96
    lr: 2e-3
data:
  class_path: raygrad.demo.text.PythonSource
  init_args:
    batch_size: 16
trainer:
  max_steps: 400
  gradient_clip_val: 1.0
  logger: false
  enable_checkpointing: false  # the launch saves its own
launch:
  num_workers: 2
  use_gpu: false
  checkpoint_steps: 100
