"""An artifact's `.debug` target: finds the operator at which it parts from eager PyTorch."""
