"""TensorRT, for RTX or classic, through the converters of torch_tensorrt."""
