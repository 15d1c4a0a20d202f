"""Builds and checks artifacts in the test's own process, which spares each one the imports."""

from scratch_models import load

import torch_artifacts
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import flat_caller, replay
from torch_exporter import backends
from torch_exporter.capture import graph_json
from torch_exporter.capture.capture import capture
from torch_exporter.capture.files import Weights
from torch_exporter.narrowing import narrow
from torch_exporter.references import files, samples


class Built:
    def __init__(
        self, folder, source, backend, outputs, *, request=None, narrowed=None, **attributes
    ):
        self.folder = folder
        self.path = folder / outputs[0]
        self.model = load(folder, source, **attributes)
        captured = capture(self.model)
        captured.write(folder / "graph", folder / "weights", folder / "signature")
        self._signatures = whole, narrower = (
            captured.signature,
            narrow(captured.signature, narrowed or {}, []),
        )
        weights, module = Weights(folder / "weights"), f"torch_exporter.backends.{backend}"
        fields = {
            "weights": weights,
            "examples": samples.examples(self.model, whole, narrower).cases,
            "calibration": samples.calibration(self.model, whole).cases,
            "model": self.model,
        }
        folders = folder / "code", folder / "debug", folder
        graph = graph_json.loads((folder / "graph").read_text())
        backends.compile(
            module,
            backends.CompileRequest(graph, narrower, whole, *folders, **fields | (request or {})),
        )
        paths = [folder / name for name in outputs]
        backends.link(
            module, folder / "code", weights, paths, self.path.with_suffix(".manifest.json")
        )
        self.artifact = torch_artifacts.load(self.path)

    def failures(self):
        """As py_artifact_test would report them."""
        manifest, lines = self.artifact.manifest, []
        tolerances = Tolerances(manifest.precision, is_quantized=bool(manifest.quantize))
        for case in files.to_test(self.model, *self._signatures, None).cases:
            self.artifact.reset()
            lines += replay(case, manifest.signature, flat_caller(self.artifact), tolerances)
        return lines
