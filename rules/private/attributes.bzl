"""Checks the attributes that Bazel has no type for.

Macros encode them as JSON and rules decode them, so a mistake fails only its own target, in analysis.
"""

_PUNCTUATION = "\t\n\r !\"#$%&'()*+,-./:;<=>?@[\\]^`{|}~"
_INHERITED = ["compatible_with", "exec_compatible_with", "tags", "target_compatible_with", "testonly", "visibility"]

LINUX_X86_64 = [Label("@platforms//cpu:x86_64"), Label("@platforms//os:linux")]
LINUX_AARCH64 = [Label("@platforms//cpu:aarch64"), Label("@platforms//os:linux")]

# A rule with these is incompatible with other platforms, and so is skipped by wildcards.
X86_RUNTIME = {"_x86_64": attr.label(default = "//rules/private:needs_x86_64_runtime")}

def inherited(kwargs, manual = False):
    """Picks the common attributes that a macro passes on to a companion target.

    Args:
        kwargs: The macro's keyword arguments.
        manual: Whether to keep the companion out of wildcards.

    Returns:
        The companion's keyword arguments.
    """
    common = {key: kwargs[key] for key in _INHERITED if key in kwargs}
    if manual and "manual" not in (common.get("tags") or []):
        common["tags"] = (common.get("tags") or []) + ["manual"]
    return common

def only_for_x86_64(kwargs, reason = "this_backend_builds_only_for_x86_64"):
    """Returns a macro's common attributes, with `target_compatible_with` limited to x86-64."""
    needs = select({Label("@platforms//cpu:x86_64"): [], "//conditions:default": [Label("//rules/private:" + reason)]})
    return kwargs | {"target_compatible_with": (kwargs.get("target_compatible_with") or []) + needs}

def needing_a_runtime(kwargs):
    """Does what X86_RUNTIME does, for a test. Bazel 9 would otherwise first fail to find a platform to run it on."""
    return only_for_x86_64(kwargs, reason = "the_sdk_has_runtimes_only_for_x86_64")

def display_label(label):
    """Returns the label as a user would type it."""
    return str(label) if label.workspace_name else "//{}:{}".format(label.package, label.name)

def is_identifier(text):
    """Returns whether the text could be a name in Python, which allows letters of any script."""
    return type(text) == "string" and text != "" and text[0] not in "0123456789" and not any([each in _PUNCTUATION for each in text.elems()])

def decode_dict(ctx, attribute):
    value = json.decode(getattr(ctx.attr, attribute))
    if type(value) != "dict":
        fail("`{}` must be a dict, got {}".format(attribute, repr(value)))
    return value

def decode_dims(ctx, model_dims = None):
    """Reads `dims`.

    Args:
        ctx: The rule's context.
        model_dims: For an artifact rule, the ranges that it may only narrow.

    Returns:
        [min, typical, max] by name.
    """
    dims = {}
    for name, given in decode_dict(ctx, "dims").items():
        if not is_identifier(name):
            fail("`dims`: {} must be usable as a Python parameter".format(repr(name)))
        sizes = [given, given] if type(given) == "int" else given
        is_range = type(sizes) == "list" and len(sizes) in (2, 3) and all([type(size) == "int" for size in sizes])
        if not is_range or sizes[0] < 0 or sizes[-1] < 1 or sorted(sizes) != sizes:
            fail("`dims`: {} must be a size, (min, max) or (min, typical, max), rising from 0 or more to 1 or more; got {}".format(repr(name), given))
        low, high = sizes[0], sizes[-1]
        typical = _geometric_mean(max(low, 1), high)
        if model_dims != None:
            if name not in model_dims:
                fail("`dims`: the model has no dim {}; it has {}".format(repr(name), model_dims.keys()))
            model_low, model_typical, model_high = model_dims[name]
            if low < model_low or high > model_high:
                fail("`dims`: {} can only narrow the model's range, {} to {}; got {}".format(repr(name), model_low, model_high, given))
            typical = min(max(model_typical, low), high)
        dims[name] = [low, sizes[1] if len(sizes) == 3 else typical, high]
    return dims

def _geometric_mean(low, high):
    root = high
    for _ in range(128):
        root = min(root, (root + low * high // root) // 2)
    return root
