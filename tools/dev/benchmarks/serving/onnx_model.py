"""The Triton model that a team would write around ONNX Runtime. It batches as ours does."""

import os
import site
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent
site.addsitedir(str(_FOLDER.parent / "runtime"))
site.addsitedir(os.environ["ONNX_RUNTIME_FOLDER"])

import numpy  # noqa: E402
import onnxruntime  # noqa: E402
import triton_python_backend_utils as triton  # noqa: E402


class TritonPythonModel:
    def initialize(self, _: Mapping[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        self._session = onnxruntime.InferenceSession(_FOLDER / "model.onnx", options)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        items = [{x.name(): x.as_numpy() for x in request.inputs()} for request in requests]
        feed = {name: numpy.concatenate([each[name] for each in items]) for name in items[0]}
        (vectors,) = self._session.run(None, feed)
        starts = numpy.cumsum([len(each["input_ids"]) for each in items[:-1]], dtype=int)
        parts = numpy.split(vectors, starts)
        return [triton.InferenceResponse([triton.Tensor("embeddings", x)]) for x in parts]
