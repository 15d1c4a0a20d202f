"""How a consumer's lock is read, and shared out."""

load("@bazel_skylib//lib:unittest.bzl", "asserts", "unittest")

# buildifier: disable=bzl-visibility
load("//rules/private/sdk:own_lock.bzl", "parse_lock", "share_of")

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
        words = [word for word in share_of("tvm", own, ours).requirements.replace("\n", " ").split(" ") if word]
        asserts.equals(env, ["--find-links", "/wheels", "Apache.TVM==0.27", "--hash=sha256:1", "apache-tvm-ffi==1"], words)
        asserts.false(env, "TVM" in share_of("torch", own, ours).requirements)
        asserts.equals(env, struct(requirements = None, problem = None), share_of("pytest", own, ours))
        asserts.true(env, "executorch is built for torch 2.14, but" in share_of("executorch", own, ours).problem)
        asserts.equals(env, None, share_of("executorch", own, own).problem)
    without_tvm = parse_lock(_LOCK.replace("Apache.TVM", "other"))
    asserts.equals(env, None, share_of("tvm", without_tvm, ours).requirements)
    asserts.true(env, "Add apache-tvm-ffi" in share_of("tvm", parse_lock(_LOCK.replace("-ffi", "-other")), ours).problem)
    return unittest.end(env)

own_lock_test = unittest.make(_own_lock_test_impl)
