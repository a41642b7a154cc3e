# tf-idf and a linear SVM on one column, with rare labels given as much say as common ones:
#   torchsvm fit --config configs/text.yaml --data.train tickets.csv
plots: true
data:
  target: label
  text: [text]
model:
  class_weight: balanced
