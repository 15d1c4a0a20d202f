import numpy
from models import scaler_py

assert scaler_py.load()(numpy.ones((1, 2), "float32")).tolist() == [[(1 + 2 + 3) * 2 + 0.5]]
