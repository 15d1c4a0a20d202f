"""How a consumer's lock is read, and shared out."""

load("@bazel_skylib//lib:unittest.bzl", "asserts", "unittest")

# buildifier: disable=bzl-visibility
load("//rules/private/sdk:own_lock.bzl", "parse_lock", "requirements_for")

_LOCK = """\
# A comment with torch==1
--find-links /wheels
Apache.TVM==0.27 \\
    --hash=sha256:1
    # via nothing
apache-tvm-ffi==1
numpy==2
safetensors[torch]==1 ; python_version >= "3.10"
torch==2.13.0+cpu \\
    --hash=sha256:2
"""

def _own_lock_test_impl(ctx):
    env = unittest.begin(ctx)
    ours = parse_lock("torch==2.14.1 \\\n --hash=sha256:3")
    for text in [_LOCK, "\357\273\277" + _LOCK.replace("\n", "\r\n")]:
        own = parse_lock(text)
        asserts.equals(env, ["apache_tvm", "apache_tvm_ffi", "numpy", "safetensors", "torch"], own.packages.keys())
        words = [word for word in requirements_for("tvm", own, ours).requirements.replace("\n", " ").split(" ") if word]
        asserts.equals(env, ["--find-links", "/wheels", "Apache.TVM==0.27", "--hash=sha256:1", "apache-tvm-ffi==1"], words)
        asserts.false(env, "TVM" in requirements_for("torch", own, ours).requirements)
        asserts.equals(env, struct(requirements = None, problem = None), requirements_for("pytest", own, ours))
        asserts.true(env, "executorch is built for torch 2.14, but" in requirements_for("executorch", own, ours).problem)
        asserts.equals(env, None, requirements_for("executorch", own, own).problem)
    asserts.true(env, "CPUs alone" in requirements_for("cuda", parse_lock(_LOCK), ours).problem)
    with_cuda = parse_lock(_LOCK + "nvidia-cublas-cu12==1\nnvidia-ml-py==1\ntriton==3\n")
    for group, names in {"cuda": ["nvidia_cublas_cu12", "triton", "torch"], "numpy": ["numpy"], "torch": ["safetensors", "torch", "nvidia_ml_py"]}.items():
        asserts.equals(env, names, parse_lock(requirements_for(group, with_cuda, ours).requirements).packages.keys())
    without_tvm = parse_lock(_LOCK.replace("Apache.TVM", "other"))
    asserts.equals(env, None, requirements_for("tvm", without_tvm, ours).requirements)
    asserts.true(env, "Add apache-tvm-ffi" in requirements_for("tvm", parse_lock(_LOCK.replace("-ffi", "-other")), ours).problem)

    # Fuzzing: whatever the damage, no line is dropped without a word.
    state = 1
    for _ in range(2000):
        state = state * 48271 % 2147483647
        place = state % len(_LOCK)
        text = _LOCK[:place] + ["", "\n", "\r", "\\", "#", "-", "\n./", "\n\303\251", "\n="][state // 1000 % 9] + _LOCK[place + state // 10000 % 3:]
        own = parse_lock(text)
        lines = [line.strip() for line in text.replace("\r\n", "\n").replace("\\\n", " ").split("\n")]
        kept = own.options + [line for entries in own.packages.values() for line in entries]
        asserts.equals(env, sorted([line for line in lines if line and line[0] != "#"]), sorted(kept))
    return unittest.end(env)

own_lock_test = unittest.make(_own_lock_test_impl)
