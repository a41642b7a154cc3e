# An exact RBF SVM on scikit-learn's digits. Nothing is downloaded.
model:
  C: 10
datamodule:
  class_path: torchsvm.examples.Digits
