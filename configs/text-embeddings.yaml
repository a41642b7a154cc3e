# An SVM on a frozen network's sentence embeddings:
#   torchsvm fit --config configs/text-embeddings.yaml --data.train tickets.csv
network:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
