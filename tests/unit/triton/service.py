import linear_model
import numpy

print(linear_model.load().forward(numpy.ones((2, 4), numpy.float32)).shape)
