# An exact RBF SVM on Fashion-MNIST (Zalando Research).
# These are the paths of Debian's and Ubuntu's dataset-fashion-mnist package. For another copy, pass
# --data.train and --data.test; each image file needs its labels file beside it.
model:
  C: 10
  gamma: scale
data:
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  test: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
