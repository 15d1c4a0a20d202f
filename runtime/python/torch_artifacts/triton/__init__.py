"""Runs artifacts inside the Python backend of Triton Inference Server.

model.py is what Triton loads. It hands each batch of requests to one of three handlers:
tensor_handler.py calls the artifact's methods, pipeline_handler.py runs a Hugging Face pipeline,
and text_stream.py streams a generator's text. interface.py says how a signature appears in Triton,
and the build and `triton_test` use it too.
"""
