# Network and head trained together, on images that are cropped and flipped at random:
#   torchsvm fit --config configs/images-fine-tuned.yaml --data.train photos
plots: true
network:
  pretrained: timm/resnet18.a1_in1k
  frozen: false
  augment:
    - class_path: torchvision.transforms.v2.RandomResizedCrop
      init_args: {size: 235, scale: [0.6, 1.0]}
    - class_path: torchvision.transforms.v2.RandomHorizontalFlip
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 0.00005}
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.CosineAnnealingLR
    init_args: {T_max: 3}
trainer:
  max_epochs: 3
