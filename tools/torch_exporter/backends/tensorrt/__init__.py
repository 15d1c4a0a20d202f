"""TensorRT, for RTX or classic, through the converters of torch_tensorrt.

`compiling` checks the `settings` and lowers each method (`torch_trt`, with `decompositions`).
`partitioning` decides what runs in TensorRT, `architectures` chooses the GPUs, and `engines` builds
the engines. If parts stay in torch, `scripting` joins them with the engines in a TorchScript file.
`linking` copies the result, and writes the initial state beside it.
"""
