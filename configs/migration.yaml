# Change the optimizer twice. On top of another config:  raygrad fit configs/gpt.yaml configs/migration.yaml
trainer:
  callbacks+:
    - class_path: raygrad.OptimizerMigration
      init_args:
        schedule:
          20: muon
          300: {to: adamw, lr: 3e-4}
