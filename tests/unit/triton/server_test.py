"""Batches, sequences and bad requests, on a real Triton."""

import concurrent.futures
import json
import re
import shlex
import socket
import time
from pathlib import Path

import numpy
import pytest
from http_calls import infer, lookup, post, statistics, tensor

from torch_artifacts.manifest import Manifest
from torch_checks import triton_server

MODELS = Path("../_triton/tests/unit/triton/models.models/models")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("triton") / "log"


@pytest.fixture(scope="module")
def server(log):
    program = "tests/unit/triton/models.serve.sh"
    with log.open("w") as out, triton_server.running(program, stdout=out) as addresses:
        yield addresses


def sequence(server, model, protocol="grpc"):
    """Returns a function that calls a method within a new sequence."""
    signature = Manifest.read(MODELS / model / f"1/artifact/{model}.manifest.json").signature
    client = triton_server.Client(server, protocol, model, signature)
    return lambda name, *inputs, **flags: client(signature.methods[name], inputs, **flags)[0]


def test_it_listens_on_localhost_only(server):
    ports = {f"{int(each.rpartition(':')[2]):04X}" for each in server.values()}
    tables = "".join(each.read_text() for each in Path("/proc/net").glob("tcp*"))
    found = re.findall(r"(\w+):(\w{4}) 0+:0000 0A", tables)
    assert {port for _, port in found} >= ports
    assert all(address.endswith("0100007F") for address, port in found if port in ports)


def test_the_requests_that_it_prints_work(server, log):
    while "linear_package/infer" not in log.read_text():
        time.sleep(0.1)
    commands = [shlex.split(x) for x in log.read_text().splitlines() if " -d " in x]
    assert len(commands) >= 3
    for _, url, _, body in commands:
        assert post(server, url.partition("/v2/")[2], body.encode()).status == 200, url


def test_a_bad_request_fails_alone_in_its_batch(server):
    batches = [[[n % 11] * (1 + n % 2)] * (1 + n % 3) for n in range(400)]
    alone = [lookup(server, each) for each in batches[:66]]
    assert {status for status, _ in alone} == {200, 400}
    before = statistics(server, "lookup")["execution_count"]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda each: lookup(server, each), batches))
    assert together == [alone[n % 66] for n in range(400)]
    assert statistics(server, "lookup")["execution_count"] - before < 400


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[10]], "index is out of range"),
        ([[1] * 7], "dim 'length' must be from 1 to 6"),
        ([[1] * 10**6], "dim 'length' must be from 1 to 6"),
        ([[]], "dim 'length' must be from 1 to 6"),
        ([[1]] * 9, "batch-size must be <= 8"),
        ([[[1]]], "unexpected shape for input 'ids'"),
    ],
)
def test_a_wrong_shape_or_index_gets_400(server, ids, message):
    status, error = lookup(server, ids)
    assert status == 400 and message in error
    assert lookup(server, [[1]])[0] == 200


def test_a_wrong_dtype_method_or_parameter_gets_400(server):
    ids, scale = tensor("ids", "INT64", [[1]]), tensor("scale", "FP32", [[1.0]])
    for inputs, parameters, message in (
        ([ids | {"datatype": "INT32"}, scale], {}, "expects 'INT64'"),
        ([ids, scale], {"method": "backward"}, "the methods are forward(ids, scale)"),
        ([ids, scale], {"top_k": 1}, "no request parameter 'top_k'"),
    ):
        status, error = infer(server, "lookup", *inputs, **parameters)
        assert status == 400 and message in error


def test_a_request_that_is_cut_off_does_no_harm(server):
    entry = {"name": "input", "datatype": "FP32", "shape": [2, 4]}
    header = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": 32}}]}).encode()
    length = {"Inference-Header-Content-Length": str(len(header))}
    assert post(server, "models/linear_aoti/infer", header + bytes(9), headers=length).status == 400
    assert post(server, "models/linear_aoti/infer", header[:30]).status == 500  # Triton's parser.
    host, port = server["http"].split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"POST /v2/models/lookup/infer HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
    assert lookup(server, [[1]])[0] == 200


def test_64_interleaved_sequences_each_get_what_they_get_alone(server):
    def conversation(number):
        call = sequence(server, "decoder_et")
        yield (logits := call("prefill", numpy.arange(1 + number % 5) + number % 40))
        for step in range(3):
            token = numpy.array(logits.reshape(-1, 50)[-1].argmax())
            yield (logits := call("decode", token, is_last=step == 2))

    alone = [list(conversation(number)) for number in range(64)]
    together = zip(*zip(*map(conversation, range(64)), strict=True), strict=True)
    numpy.testing.assert_equal(list(map(list, together)), alone)


def test_a_bad_request_leaves_its_sequence_as_it_was(server):
    first, second = sequence(server, "decoder_et", "http"), sequence(server, "decoder_et")
    with pytest.raises(Exception, match=r"\[400\].*out of range"):
        first("decode", numpy.array(50))
    token = numpy.array(3)
    assert (first("decode", token, is_last=True) == second("decode", token, is_last=True)).all()
    for parameters in {}, {"sequence_id": 10**9}:
        assert infer(server, "decoder_et", tensor("token", "INT64", [1]), **parameters)[0] == 400


def resident_mib(model):
    for process in Path("/proc").glob("[0-9]*"):
        if f"{MODELS.resolve()}/{model}/".encode() in (process / "cmdline").read_bytes():
            return int((process / "statm").read_text().split()[1]) / 256
    raise AssertionError(f"no process runs {model}")


@pytest.mark.parametrize("ends", [True, False], ids=["ends", "times out"])
def test_a_sequence_frees_its_state(server, ends):
    import ml_dtypes

    before, x = resident_mib("methods"), numpy.ones(3, ml_dtypes.bfloat16)
    calls = [sequence(server, "methods") for _ in range(8)]
    assert [each("forward", x, numpy.empty(0)) for each in calls] == [3] * 8
    assert resident_mib("methods") > before + 64 or not ends
    if ends:
        assert [list(each("read", is_last=True)) for each in calls] == [[3, 3]] * 8
    else:
        time.sleep(10)
        with pytest.raises(Exception, match="START flag"):
            calls[0]("read")
    # The freed memory stays in a pool, from which the next sequences take theirs.
    full = resident_mib("methods")
    for each in [sequence(server, "methods") for _ in range(8)]:
        each("forward", x, numpy.empty(0))
    assert resident_mib("methods") < max(full, before + 8 * 16) + 48
