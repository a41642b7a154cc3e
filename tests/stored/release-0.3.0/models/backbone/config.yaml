plots: false
checkpoint_seconds: 60.0
model:
  C: 1.0
  kernel: rbf
  gamma: scale
  degree: 3
  coef0: 0.0
  strategy: auto
  loss: hinge
  features: auto
  fit_intercept: true
  probability: false
  tol: 0.1
  max_iter: -1
  memory_mb: 2048.0
data:
  missing: []
  categorical: []
  numeric: []
  ignore: []
  train: rows.npz
  holdout: 0.0
  scale: auto
network:
  backbone:
    class_path: torchsvm.examples.MLP
    init_args:
      widths:
      - 4
      - 8
  frozen: true
  batch_size: 128
  learn_gamma: false
  interval: epoch
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  logger: false
  fast_dev_run: false
  max_epochs: -1
  max_steps: -1
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: true
  enable_model_summary: false
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
