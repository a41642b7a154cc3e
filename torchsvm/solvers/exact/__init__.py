"""The exact SVM: a kernel expansion over the support vectors, solved in the dual."""
