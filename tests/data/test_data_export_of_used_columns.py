"""The torch encoding, which ONNX traces, agrees with the schema on very wide sparse rows."""

import numpy as np
import torch

from torchsvm.data import Schema
from torchsvm.model.encoding import Encoding


def test_the_torch_encoding_keeps_the_columns_in_use():
    schema = Schema([0, 1], 3, is_sparse=True, scale=(1, 2, 1), input_width=5, used_columns=(1, 4))
    raw = np.array([[3, 7, 0, 4, 8]], np.float32)
    assert schema.encode(raw).toarray().tolist() == [[7, 4, 5]]
    assert Encoding(schema, torch.float32)(torch.from_numpy(raw)).tolist() == [[7, 4, 5]]
