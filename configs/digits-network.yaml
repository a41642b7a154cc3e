# A small network with an SVM head, trained end to end.
network:
  backbone:
    class_path: torchsvm.examples.MLP
    init_args:
      widths: [64, 128, 64]
  frozen: false
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      lr: 0.003
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.CosineAnnealingLR
    init_args:
      T_max: 20
datamodule:
  class_path: torchsvm.examples.Digits
trainer:
  max_epochs: 20
