"""The rules, used from another workspace. The tests share it, and each undoes its changes."""

import functools
import hashlib
import http.server
import json
import os
import re
import shutil
import signal
import tarfile
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from workspaces import CHECKOUT, Workspace, copy_of

TESTS = ["//models:scaler.test", "//models:py_test"]
FOR_NEW_WEIGHTS = {"TorchCapture", "ArtifactLink", "TorchReference", "ArtifactValidate"}
BOOKKEEPING = {"BazelWorkspaceStatusAction"}
UPDATE = "bazel run //models:scaler.update"


class Consumer(Workspace):
    def __init__(self, scratch):
        super().__init__(copy_of("consumer", scratch / "my consumer"), scratch / "out")
        self.source = self.root / "models/scaler.py"
        self.references = self.root / "models/scaler.references.safetensors"
        self._scratch = scratch
        documented = re.findall(r"(?m)^\w+:gpu .*\n", (CHECKOUT / "docs/how-to/gpu.md").read_text())
        with (self.root / ".bazelrc").open("a") as settings:
            settings.writelines(documented)

    def train(self, bias):
        weights = {"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([bias])}
        torch.save(weights, self.root / "models/scaler.pt")

    def actions_run_by(self, *arguments):
        """Returns their mnemonics. An execution log would take seconds to hash the SDK."""
        profile = self._scratch / "profile.json"
        self.bazel(*arguments, f"--profile={profile}", "--noslim_profile")
        events = json.loads(profile.read_bytes())["traceEvents"]
        actions = [each for each in events if each.get("cat") == "action processing"]
        return {each["args"]["mnemonic"] for each in actions} - BOOKKEEPING

    def failures(self):
        """Returns what each test prints. All of them must fail."""
        logs = [self.bazel("test", test, "--test_output=errors", succeeds=False) for test in TESTS]
        assert all("1 fails locally" in log for log in logs), logs
        return logs


@pytest.fixture(scope="module")
def started():
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Consumer(Path(scratch))
        try:
            workspace.train(bias=3.0)
            workspace.bazel("run", "//models:scaler.update")
            workspace.first_log = workspace.bazel("test", *TESTS)
            yield workspace
        finally:
            workspace.bazel("clean", "--expunge")


@pytest.fixture
def workspace(started):
    saved = {path: path.read_bytes() for path in (started.root / "models").iterdir()}
    started.bazel("test", *TESTS)
    yield started
    for path, content in saved.items():
        path.write_bytes(content)


def test_a_successful_build_is_quiet(workspace):
    assert not re.findall("^(?:INFO: From|WARNING|DEBUG).*", workspace.first_log, re.MULTILINE)


def test_a_comment_runs_no_compiler_and_no_artifact_test(workspace):
    workspace.source.write_bytes(b"# A note.\r\n" + workspace.source.read_bytes())
    assert workspace.actions_run_by("test", *TESTS[1:]) == {"TorchCapture", "TorchReference"}


def test_new_weights_only_link_and_fail_until_the_update(workspace):
    workspace.train(bias=3.01)
    actions = workspace.actions_run_by("build", "//models:scaler_tvm")
    assert actions == FOR_NEW_WEIGHTS
    for log in workspace.failures():
        assert "case 'stored/forward/smallest', call 1 (forward), output 'output'" in log
        assert "(error 0.02, tolerance" in log and UPDATE in log
    workspace.bazel("run", "//models:scaler.update")
    workspace.bazel("test", *TESTS)


@pytest.mark.slow
def test_a_cc_test_needs_no_toolchain_and_fails_like_the_others(workspace):
    test = "test", "//models:cc_test", "--test_output=errors"
    workspace.bazel(*test)
    workspace.train(bias=3.01)
    log = workspace.bazel(*test, succeeds=False)
    assert "case 'stored/forward/smallest', call 1 (forward), output 'output'" in log
    assert "(error 0.02, tolerance" in log and UPDATE in log
    workspace.references.unlink()
    log = workspace.bazel(*test, succeeds=False)
    assert "does not exist yet" in log and UPDATE in log


def test_absent_references_fail_with_the_command(workspace):
    workspace.references.unlink()
    assert all("does not exist yet" in log and UPDATE in log for log in workspace.failures())


def test_a_broken_model_shows_its_line_and_keeps_the_references(workspace):
    before = workspace.references.read_bytes()
    source = workspace.source.read_text()
    workspace.source.write_text(source.replace("* GAIN", "* GIAN"))
    log = workspace.bazel("run", "//models:scaler.update", succeeds=False)
    line = source[: source.index("* GAIN")].count("\n") + 1
    assert f"  models/scaler.py:{line}\n" in log and "GIAN" in log and "Traceback" not in log
    assert workspace.references.read_bytes() == before


def test_a_branch_on_values_is_explained_briefly_and_a_flag_shows_all(workspace):
    source = workspace.source.read_text()
    workspace.source.write_text(source.replace("* GAIN", "* (GAIN if x.sum() > 0 else 1)"))
    log = workspace.bazel("build", "//models:scaler", succeeds=False)
    assert "//models:scaler: tracing 'forward' failed\n  models/scaler.py:" in log
    assert "torch.where or torch.cond" in log and "Traceback" not in log
    flag = re.search(r"--@\S+verbose", log)[0]
    assert "Traceback" in workspace.bazel("build", flag, "//models:scaler", succeeds=False)


def test_one_error_lists_the_missing_operators_with_their_lines(workspace):
    source = workspace.source.read_text()
    missing = "* torch.linalg.svdvals(x).sum() * torch.linalg.qr(x).R.sum()"
    workspace.source.write_text(source.replace("* GAIN", missing))
    log = workspace.bazel("build", "//models:scaler_tvm", succeeds=False)
    line = source[: source.index("* GAIN")].count("\n") + 1
    assert log.count(f"models/scaler.py:{line}\n") == 2, log
    assert "svd" in log and "linalg_qr" in log and "torch_aot_library" in log


@pytest.mark.slow
def test_a_backend_from_another_workspace_passes_the_conformance_suite(workspace):
    tests = "@example_backend//:conformance_test", "//models:exported_test"
    workspace.bazel("build", "//models:exported_report", "//models:wrapped")
    workspace.bazel("test", *tests, "--test_output=errors")


def test_a_wrong_artifact_fails_its_build_and_debug_finds_the_operator(workspace):
    log = workspace.bazel("build", "//models:wrong", succeeds=False)
    assert "//models:wrong: the artifact disagrees with eager PyTorch:\n  case '" in log
    assert "\n  bazel run //models:wrong.debug\n" in log and "Traceback" not in log
    workspace.bazel("build", "--norun_validations", "//models:wrong")
    try:
        log = workspace.bazel("run", "//models:wrong.debug")
        assert "aten.relu.default\n  models/scaler.py:" in log
        log = workspace.bazel("test", "//wrong_repro:test", "--test_output=errors", succeeds=False)
        assert "case 'computed/cases/fault', call 1" in log
    finally:
        shutil.rmtree(workspace.root / "wrong_repro", ignore_errors=True)


@pytest.mark.slow
def test_aotinductor_builds_and_validates(workspace):
    assert {"AotiCompile", "ArtifactValidate"} <= workspace.actions_run_by(
        "build", "//models:scaler_aoti"
    )


def test_a_checkpoint_comes_from_a_hub_by_commit_and_hash(workspace, tmp_path):
    module, commit, tokens = workspace.root / "MODULE.bazel", "0123456789" * 4, set()
    (folder := tmp_path / f"team/scaler/resolve/{commit}").mkdir(parents=True)
    # These are new each time, so that Bazel's cache lacks them.
    config = json.dumps({"width": 7, "id": os.urandom(8).hex()}).encode()
    contents = {"weights.pt": os.urandom(64), "config.json": config, "é文#?%41.txt": os.urandom(8)}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    digest = digests["weights.pt"]

    class Hub(http.server.SimpleHTTPRequestHandler):
        """A private repository that was renamed, whose weights are on another port."""

        def send_head(self):
            tokens.add((self.server is server, self.headers["Authorization"]))
            if self.server is not server:
                return super().send_head()
            if self.headers["Authorization"] != "Bearer secret":
                return self.send_error(401)
            if self.path.startswith("/old/"):
                return self.redirect(self.path.replace("/old/", "/team/"))
            if self.path.endswith(".pt"):
                return self.redirect(f"http://127.0.0.1:{storage.server_port}{self.path}")
            return super().send_head()

        def redirect(self, location):
            self.send_response(307)
            self.send_header("Location", location)
            self.end_headers()

    def query(revision, sha256, endpoint=None, token="secret\n", owner="team", **expectation):
        module.write_text(
            f'{before}hub = use_repo_rule("@rules_torch_export//rules:repositories.bzl", '
            f'"huggingface_files")\nhub(name = "net", repo = "{owner}/scaler", '
            f'commit = "{revision}", files = {digests | {"weights.pt": sha256}})\n'
        )
        endpoint = endpoint or f"http://127.0.0.1:{server.server_port}/"
        variables = f"HF_ENDPOINT={endpoint}", f"HF_TOKEN={token}", f"HF_HOME={tmp_path}"
        flags[:] = [f"--repo_env={each}" for each in variables]
        return workspace.bazel("cquery", "--output=files", "@net", *flags, **expectation)

    before, flags, handler = module.read_text(), [], functools.partial(Hub, directory=tmp_path)
    server, storage = (http.server.HTTPServer(("127.0.0.1", 0), handler) for _ in range(2))
    for each in server, storage:
        threading.Thread(target=each.serve_forever, daemon=True).start()
    try:
        assert "a branch or a tag can move" in query("main", digest, succeeds=False)
        log = query(commit, digest, token="sec\nret42", succeeds=False)
        assert "HF_TOKEN holds" in log and "ret42" not in log
        assert "Checksum was" in query(commit, "0" * 64, succeeds=False)
        (tmp_path / "token").write_text("secret\n")  # As `hf auth login` saves it.
        log = query(commit, digest, token="", owner="old")
        assert "net/weights.pt" in log and "net/config.json" not in log
        assert {token for is_hub, token in tokens if not is_hub} == {None}
        workspace.bazel("build", "//hub:configured", *flags)
        assert "7" in (workspace.root / "bazel-bin/hub/configured.signature.json").read_text()
        # Bazel takes nothing over plain HTTP without its hash.
        assert f'"weights.pt": "{digest}"' in query(commit, "", tmp_path.as_uri(), succeeds=False)
    finally:
        server.shutdown()
        storage.shutdown()
        module.write_text(before)


@pytest.mark.parametrize("strategy", ["worker", "sandboxed"])
@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("import models.service_test", "Add the file to `srcs`"),
        ("open('models/service_test.py')", "Add the file to `data`"),
    ],
)
def test_what_is_not_declared_is_not_there(workspace, strategy, code, advice):
    workspace.source.write_text(f"{code}\n{workspace.source.read_text()}")
    flag = f"--strategy=TorchCapture={strategy}"
    assert advice in workspace.bazel("build", flag, "//models:scaler", succeeds=False)


def test_workers_are_the_default_and_a_sandbox_gives_the_same_bytes(workspace):
    source, built = workspace.source.read_text(), workspace.root / "bazel-bin/models"

    def build(factor, runner, *flags):
        workspace.source.write_text(source.replace("* GAIN", f"* GAIN * {factor}"))
        log = workspace.bazel("build", *flags, "//models:scaler_tvm")
        assert re.search(rf"processes: 1 internal, 7 \S*{runner}\.", log), log
        return (built / "scaler_tvm.manifest.json").read_bytes()

    # The build in between makes Bazel run every action again.
    first, other = build(5, "worker"), build(3, "worker")
    assert other != first == build(5, "sandbox", "--spawn_strategy=sandboxed")


def test_an_interrupted_build_leaves_no_process(workspace, tmp_path):
    workspace.source.write_text(f"""
import os, signal
os.symlink(os.readlink("/proc/self"), {str(tmp_path / "pid")!r})
signal.pause()""")
    client = workspace.start("build", "//models:scaler")
    while not (tmp_path / "pid").is_symlink():
        assert client.poll() is None
        time.sleep(0.1)
    client.send_signal(signal.SIGINT)
    client.wait()
    deadline = time.monotonic() + 60
    while Path("/proc", (tmp_path / "pid").readlink()).exists():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_another_platform_skips_what_it_cannot_have(workspace):
    flag = "--platforms=@rules_torch_export//rules/platforms:linux_aarch64"
    for target, reason in [
        ("//models:scaler_aoti", "this_backend_builds_only_for_x86_64"),
        ("//models:scaler.test", "the_sdk_has_runtimes_only_for_x86_64"),
    ]:
        assert reason in workspace.bazel("build", flag, target, succeeds=False)
    workspace.bazel("build", flag, "//models:scaler_tvm")
    library = (workspace.root / "bazel-bin/models/scaler_tvm.so").read_bytes()
    assert library[18] == 183  # ELF's number for aarch64.


def test_an_update_that_stops_half_way_keeps_the_references(workspace):
    before = sorted(workspace.references.parent.iterdir()), workspace.references.read_bytes()
    workspace.bazel("run", "--run_under=ulimit -f 1;", "//models:scaler.update", succeeds=False)
    assert before == (
        sorted(workspace.references.parent.iterdir()),
        workspace.references.read_bytes(),
    )


@pytest.mark.slow
def test_a_service_imports_the_artifact(workspace):
    toolchains = [f"@rules_torch_export//rules/toolchains:sdk_{each}" for each in ("python", "cc")]
    workspace.bazel("test", "//models:service_test", f"--extra_toolchains={','.join(toolchains)}")


def test_a_tuning_log_is_written_replayed_and_renewed(workspace):
    module, tune = "//models:tuned_tvm", "//models:tuned_tvm.tune"
    assert f"not tuned. To write it: bazel run {tune}" in workspace.bazel("build", module)
    assert "After: " in workspace.bazel("run", tune, "--", "--trials", "2")
    assert "TvmCompile" in workspace.actions_run_by("build", module)
    workspace.train(bias=4.0)
    assert workspace.actions_run_by("build", module) == FOR_NEW_WEIGHTS

    flag = "--@rules_torch_export//rules/settings:cpu=x86-64-v2"
    log = workspace.bazel("build", flag, module, succeeds=False)
    assert "made for the CPU x86-64-v" in log and f"Renew it with: bazel run {flag} {tune}" in log
    workspace.bazel("run", flag, tune, "--", "--trials", "1")
    workspace.bazel("build", flag, module)


def test_what_needs_a_gpu_is_skipped_and_the_rest_is_built(workspace):
    log = workspace.bazel("test", "//gpu:all", *TESTS, "--show_result=99")
    assert len(re.findall(r"//gpu:(?:py|cc)_test +SKIPPED", log)) == 2
    assert "//gpu:aoti was skipped" in log and "//gpu:classic was skipped" in log
    assert "bazel-bin/gpu/trt.engine" in log and "bazel-bin/gpu/tvm.so" in log


@pytest.mark.slow
def test_a_gpu_runner_reuses_the_builders_work_and_fails_without_its_gpu(workspace, tmp_path):
    cache, log = f"--disk_cache={tmp_path}/cache", tmp_path / "actions.json"
    workspace.source.write_text(workspace.source.read_text().replace("* GAIN", "* GAIN * 2"))
    workspace.bazel("build", cache, "//gpu:trt", "//gpu:tvm")
    for test in ("//gpu:py_test", "//gpu:cc_test"):
        arguments = "--config=gpu", "--test_output=errors", f"--execution_log_json_file={log}"
        assert "NVIDIA's driver" in workspace.bazel("test", cache, test, *arguments, succeeds=False)
        for action in json.loads(f"[{log.read_text().replace('}{', '},{')}]"):
            properties = action.get("platform", {}).get("properties", [])
            is_on_gpu = {"name": "gpu", "value": "1"} in properties
            assert is_on_gpu == (action["mnemonic"] == "TestRunner")
            if action["mnemonic"] in ("TorchCapture", "TrtCompile", "TvmCompile", "ArtifactLink"):
                assert action["cacheHit"]


def test_only_the_compiler_is_placed_on_a_gpu(workspace):
    graph = workspace.bazel("aquery", "--config=gpu", "//gpu:aoti")
    platforms = dict(re.findall(r"(?s)Mnemonic: (\w+).*?Execution platform: \S+:(\w+)", graph))
    on_gpu = dict.fromkeys(["AotiCompile", "ArtifactValidate"], "linux_x86_64_gpu")
    assert platforms == on_gpu | {"ArtifactExplain": "host", "ArtifactLink": "host"}
    log = workspace.bazel("build", "--config=gpu", "//gpu:aoti", succeeds=False)
    assert "AOTInductor for CUDA" in log


def test_only_actions_on_a_gpu_get_the_variables_that_expose_it(workspace, tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    variables = "CUDA_VISIBLE_DEVICES=3", f"LD_LIBRARY_PATH=/usr/share:{tmp_path}"
    flags = ["--config=gpu", *(f"--repo_env={each}" for each in variables)]
    graph = workspace.bazel("aquery", *flags, "//gpu:aoti")
    actions = {re.search(r"Mnemonic: (\w+)", x)[1]: x for x in graph.split("\naction ")[1:]}
    assert f"[CUDA_VISIBLE_DEVICES=3, LD_LIBRARY_PATH={tmp_path}," in actions["AotiCompile"]
    assert "no-cache" in actions["AotiCompile"] and "CUDA_" not in actions["ArtifactLink"]


@pytest.mark.slow
def test_classic_tensorrt_takes_the_consumers_lock(workspace):
    command, module = ("build", "--config=gpu", "//gpu:classic"), workspace.root / "MODULE.bazel"
    assert "needs your own lock" in workspace.bazel(*command, succeeds=False)
    before = module.read_text()
    lock = "@rules_torch_export//tools:locks/wheels/tensorrt_rtx.lock"
    extension = 'use_extension("@rules_torch_export//rules:extensions.bzl", "torch_export")'
    try:
        module.write_text(f'{before}{extension}.tensorrt_classic(lock = "{lock}")\n')
        assert "but tensorrt_rtx is installed" in workspace.bazel(*command, succeeds=False)
    finally:
        module.write_text(before)


@pytest.mark.slow
def test_a_model_from_save_pretrained_goes_through_every_rule(workspace):
    import tiny_models

    saved, auto_class = workspace.root / "hub/saved", "AutoModelForSequenceClassification"
    assert "lacks config.json" in workspace.bazel("build", "//hub:classifier", succeeds=False)
    model = tiny_models.save(saved, auto_class, "bert", shard_size="20KB")
    model.save_pretrained(saved / "checkpoint-500")
    (saved / "trainer_state.json").write_text("{}")
    workspace.bazel("test", "//hub:classifier_test", "//hub:bundle")
    with tarfile.open(workspace.root / "bazel-bin/hub/bundle.tar") as bundle:
        assets = {Path(x).name for x in bundle.getnames() if ".assets/" in x}
    assert assets == {
        "config.json",
        "huggingface_task.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert '{"label": "LABEL_' in workspace.bazel("run", "//hub:classifier_et.run", "--", "it's $A")
    assert "classifier_et" in workspace.bazel("run", "//hub:report")
    workspace.bazel("run", "//hub:classifier_et.debug")
    assert "Only a huggingface_model" in workspace.bazel(
        "run", "//models:exported.run", succeeds=False
    )
