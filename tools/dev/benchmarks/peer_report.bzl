"""Declares a report that compares a pretrained model's artifacts with other inference engines."""

load("//rules:defs.bzl", "torch_aot_library", "tvm_module")
load("//rules/private/artifact:artifact_report.bzl", "report")  # buildifier: disable=bzl-visibility

# The suffixes of the artifacts that //models/pretrained declares for both models.
_COMMON = ["aoti", "et", "package", "tvm", "tvm_float16", "tvm_int8"]

# Eager PyTorch and the peers use AVX-512 where there is any. Elsewhere these are listed as not run.
_AVX512 = {
    "aoti_v4": (torch_aot_library, {"cpu": "x86-64-v4"}),
    "aoti_v4_bfloat16": (torch_aot_library, {"cpu": "x86-64-v4", "precision": "bfloat16"}),
    "tvm_v4": (tvm_module, {"cpu": "x86-64-v4"}),
    "tvm_vnni_int8": (tvm_module, {"cpu": "x86-64-v4-vnni", "quantize": "int8"}),
}
_WINOGRAD = {"tvm_v4_winograd4": (tvm_module, {"cpu": "x86-64-v4", "options": {"winograd": 4}})}

def peer_report(name, more_artifacts = [], winograd = False):
    """Declares the report, and the AVX-512 artifacts that only it uses.

    Args:
        name: The model's name in //models/pretrained, and the report's.
        more_artifacts: The suffixes of further artifacts in that package.
        winograd: Whether to add a TVM artifact with 4x4 Winograd tiles.
    """
    model = "//models/pretrained:" + name
    variants = _AVX512 | (_WINOGRAD if winograd else {})
    for suffix, (macro, attributes) in variants.items():
        macro(name = name + "_" + suffix, model = model, tags = ["manual"], **attributes)
    report(
        name = name,
        artifacts = [model + "_" + x for x in more_artifacts + _COMMON] + [name + "_" + x for x in variants],
        module = "benchmarks.peers",
        program = ":peers",
        sizes = json.encode([{"batch": 1}, {"batch": 8}]),
        tags = ["manual"],
    )
