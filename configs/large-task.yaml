# A streamed RBF SVM. Make its data first:
#   python scripts/make_large_task.py data/large/train --rows 5000000
#   python scripts/make_large_task.py data/large/test --rows 200000 --seed 1
model:
  C: 1
data:
  train: data/large/train
  test: data/large/test
