"""Calls the artifact that the argument names, and prints what the process runs on."""

import importlib
import importlib.metadata
import json
import sys

model = importlib.import_module(sys.argv[1]).load()
numpy = importlib.import_module("numpy")
report = {
    "result": model(numpy.array([[1, 2]], numpy.float32)).tolist(),
    "python": "{}.{}".format(*sys.version_info),
    "numpy": numpy.__file__,
    "torches": [str(x.locate_file("")) for x in importlib.metadata.distributions(name="torch")],
}
print(json.dumps(report))
