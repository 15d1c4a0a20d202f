"""Runs the artifact of a huggingface_model on its task: text, an image or sound in, an answer out.

`generate` needs only NumPy. Its loop is in generation.py, over decoder.py and sampling.py.

The modules in `pipelines` need transformers. They reuse its pre- and post-processing, with a
stand-in for its model that calls the artifact.
"""
