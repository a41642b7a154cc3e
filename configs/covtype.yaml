# Forest cover types: 581,012 rows, 54 columns, 7 classes (Blackard, Dean and Anderson; UCI).
# Give it your copy, whose last column is the label:
#   torchsvm fit --config configs/covtype.yaml --data.train covtype.data.gz
model:
  C: 100
  gamma: 0.7
