# An SVM on a frozen network's features. Give it a folder with a subfolder for each class:
#   torchsvm fit --config configs/images.yaml --data.train photos
plots: true
network:
  pretrained: timm/resnet18.a1_in1k
