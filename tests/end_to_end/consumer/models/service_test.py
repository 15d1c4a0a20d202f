import torch
from models import scaler_py

assert scaler_py.load()(torch.tensor([[1.0, 1.0]])).tolist() == [[(1 + 2 + 3) * 2 + 0.5]]
