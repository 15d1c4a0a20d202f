"""Talks to Triton in plain JSON, as a client without tritonclient would."""

import json

import numpy
import urllib3


def post(addresses, path, body=None, **options):
    body = body if isinstance(body, bytes) else json.dumps(body or {})
    url = f"http://{addresses['http']}/v2/{path}"
    return urllib3.request("POST", url, body=body, retries=False, timeout=120, **options)


def tensor(name, datatype, data):
    return {"name": name, "datatype": datatype, "shape": numpy.shape(data), "data": data}


def infer(addresses, model, *inputs, outputs=(), **parameters):
    """Returns the status, and the outputs' data by name or else the error."""
    body = {"inputs": inputs, "parameters": parameters, "outputs": [{"name": x} for x in outputs]}
    response = post(addresses, f"models/{model}/infer", body)
    answer = response.json()
    return response.status, answer.get("error") or {x["name"]: x["data"] for x in answer["outputs"]}


def lookup(addresses, ids):
    inputs = tensor("ids", "INT64", ids), tensor("scale", "FP32", [[1.0]] * len(ids))
    return infer(addresses, "lookup", *inputs, outputs=["vectors"])


def statistics(addresses, model):
    url = f"http://{addresses['http']}/v2/models/{model}/stats"
    return urllib3.request("GET", url).json()["model_stats"][0]
