trainer:
  max_epochs: 2
  default_root_dir: output
data:
  batch_size: 16
