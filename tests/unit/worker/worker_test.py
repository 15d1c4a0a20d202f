"""Speaks to a worker as Bazel does. tests/end_to_end has Bazel itself do so."""

import json
import socket
import subprocess
import time
from pathlib import Path

import pytest

MODELS = Path("models").absolute()
MODEL = """
import os, signal, socket, subprocess, sys, torch
{}
def Model(): return torch.nn.ReLU()
def get_inputs(): return torch.randn(3)
"""


class Worker:
    def __init__(self, folder, tool="model", **variables):
        self.folder = folder
        (folder / "tmp").mkdir()
        self.process = subprocess.Popen(
            [Path(f"rules/private/{tool}_exporter.sh").absolute(), "--persistent_worker"],
            cwd=folder,
            env={
                "RUNFILES_DIR": str(Path.cwd().parent),
                "TMPDIR": str(folder / "tmp"),
                **variables,
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, *arguments):
        print(json.dumps({"arguments": arguments}), file=self.process.stdin, flush=True)

    def receive(self):
        response = json.loads(self.process.stdout.readline())
        return response["exitCode"], response["output"]

    def start_capture(self, code=""):
        (self.folder / "model.py").write_text(MODEL.format(code))
        (self.folder / "spec").write_text('{"main": "model.py", "factory": "Model"}')
        outputs = "--graph=graph", "--weights=weights", "--signature=signature"
        self.send("capture", "--label=//:model", "--model=spec", *outputs)

    def capture(self, code=""):
        self.start_capture(code)
        return self.receive()

    def megabytes(self):
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) // 256

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Worker(tmp_path_factory.mktemp("worker")) as started:
        yield started


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_nothing_of_one_model_reaches_the_next(worker):
    assert worker.capture() == (0, "")
    graph, memory = (worker.folder / "graph").read_text(), worker.megabytes()
    meddling = """
torch.nn.functional.relu = lambda x, inplace: x.sin()
torch.set_default_dtype(torch.float64)
os.environ["LEFT"], sys.kept = "behind", torch.ones(2**26)
print("noise")"""
    assert worker.capture(meddling) == (0, "")
    assert "aten.sin" in (worker.folder / "graph").read_text()
    assert worker.capture("assert 'LEFT' not in os.environ") == (0, "")
    assert (worker.folder / "graph").read_text() == graph and worker.megabytes() < memory + 20


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "//:model: it crashed with SIGSEGV."),
        ("os.kill(os.getpid(), signal.SIGKILL)", "most likely for lack of memory"),
        ("sys.exit(0)", "importing model.py failed"),
        ("import undeclared", "Add the file to `srcs`"),
    ],
)
def test_a_fault_fails_one_action_with_its_cause(worker, code, cause):
    status, output = worker.capture(code)
    assert status == 1 and cause in output
    assert worker.capture() == (0, "") and not any((worker.folder / "tmp").iterdir())


def test_there_is_no_network(worker):
    with socket.create_server(("127.0.0.1", 0)) as server:
        status, output = worker.capture(f"socket.create_connection({server.getsockname()})")
    assert status == 1 and "Network is unreachable" in output


def test_a_killed_worker_leaves_no_process_and_no_file(tmp_path):
    with Worker(tmp_path) as worker:
        worker.start_capture("""
command = [sys.executable, "-c", "import signal; signal.pause()"]
compiler = subprocess.Popen(command, process_group=0)
open("started", "w").write(f"{os.getpid()} {os.getppid()} {compiler.pid}")
os.rename("started", "pids")
compiler.wait()""")
        wait_for((tmp_path / "pids").exists)
    wait_for(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())))
    assert not any((tmp_path / "tmp").iterdir())


def test_an_idle_worker_gives_its_memory_back(tmp_path):
    with Worker(tmp_path, TORCH_EXPORTER_IDLE_SECONDS="1") as worker:
        assert worker.capture() == (0, "")
        wait_for(lambda: worker.megabytes() < 50)
        assert worker.capture() == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "files", "rounds"),
    [
        # Without precompiled headers, and then with them.
        ("aoti", ["decoder_aoti.pt2"], 2),
        # TVM's own order of some statements changes in about one run of five.
        ("tvm", ["decoder_tvm.so", "decoder_tvm.weights.safetensors"], 8),
    ],
)
def test_the_bytes_do_not_depend_on_what_came_before(tmp_path, backend, files, rounds):
    both = f"--backend=torch_exporter.backends.{backend}", "--code=code"
    inputs = [f"--{name}={MODELS}/decoder.{name}.json" for name in ("graph", "signature")]
    weights = f"--weights={MODELS}/decoder.captured.safetensors"
    with Worker(tmp_path, f"backends/{backend}") as worker:
        for _ in range(rounds):
            worker.send("compile", *both, *inputs, "--cpu=x86-64-v3")
            assert worker.receive() == (0, "")
            worker.send("link", *both, weights, "--manifest=manifest", "--outputs", *files)
            assert worker.receive() == (0, "")
            assert all((tmp_path / x).read_bytes() == (MODELS / x).read_bytes() for x in files)
    assert len(list(tmp_path.rglob("*.gch"))) == (2 if backend == "aoti" else 0)
