"""Describes the SDK's GCC to Bazel's C++ rules."""

load("@rules_cc//cc:action_names.bzl", "ALL_CC_COMPILE_ACTION_NAMES", "ALL_CC_LINK_ACTION_NAMES", "ALL_CPP_COMPILE_ACTION_NAMES")
load("@rules_cc//cc:cc_toolchain_config_lib.bzl", "feature", "flag_group", "flag_set", "tool_path", "with_feature_set")
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")

_TRIPLE = "x86_64-conda-linux-gnu"
_TOOLS = ["ar", "cpp", "gcc", "gcov", "ld", "nm", "objcopy", "objdump", "strip"]

def _flags(actions, flags, mode = None):
    return flag_set(
        actions = actions,
        flag_groups = [flag_group(flags = flags)],
        with_features = [with_feature_set(features = [mode])] if mode else [],
    )

def _sdk_cc_config_impl(ctx):
    compile_flags = feature(
        name = "default_compile_flags",
        enabled = True,
        flag_sets = [
            # Bazel checks includes by their paths, which must stay relative to the execution root.
            _flags(ALL_CC_COMPILE_ACTION_NAMES, ["-no-canonical-prefixes", "-fno-canonical-system-headers", "-Wall"]),
            _flags(ALL_CC_COMPILE_ACTION_NAMES, ["-O2", "-DNDEBUG"], "opt"),
            _flags(ALL_CC_COMPILE_ACTION_NAMES, ["-g"], "dbg"),
            _flags(ALL_CPP_COMPILE_ACTION_NAMES, ["-std=c++17"]),
        ],
    )
    link_flags = feature(
        name = "system_libraries",
        enabled = True,
        flag_sets = [_flags(ALL_CC_LINK_ACTION_NAMES, ["-no-canonical-prefixes", "-lstdc++", "-lm", "-pthread"])],
    )
    return cc_common.create_cc_toolchain_config_info(
        ctx = ctx,
        toolchain_identifier = "torch_sdk_gcc",
        target_system_name = _TRIPLE,
        target_cpu = "k8",
        target_libc = "glibc",
        compiler = "gcc",
        tool_paths = [tool_path(name = tool, path = "root/bin/{}-{}".format(_TRIPLE, tool)) for tool in _TOOLS],
        cxx_builtin_include_directories = ["root"],
        features = [
            compile_flags,
            link_flags,
            feature(name = "dbg"),
            feature(name = "opt"),
            feature(name = "supports_pic", enabled = True),
        ],
    )

sdk_cc_config = rule(implementation = _sdk_cc_config_impl)
