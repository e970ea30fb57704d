# Many nodes. On one of the cluster's own, on top of another config:
#   raygrad fit configs/gpu_node.yaml configs/cluster.yaml --launch.storage_path=s3://BUCKET/runs
launch:
  address: auto
  num_workers: [16, 32]
  use_gpu: true
  cpus_per_worker: 8
  storage_path: /mnt/shared/runs
  name: gpt
  resume: true  # the same command goes on after a stop
  max_failures: 10
  checkpoint_minutes: 10
  keep_checkpoints: 3
