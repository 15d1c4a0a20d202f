"""The attributes that trade accuracy for speed. They never change a signature."""

_CHOICES = {"precision": ["bfloat16", "float16", "tf32"], "quantize": ["int8", "int4"]}

def precision_attrs(*names):
    """Returns the rule attributes `precision`, `quantize` with `keep_float`, or both, for `precision_settings` to check."""
    return {name: attr.string() for name in names} | ({"keep_float": attr.string_list()} if "quantize" in names else {})

def precision_settings(ctx, has_tf32 = False):
    """Checks `precision` and `quantize`, where the rule has them.

    Args:
        ctx: The context of a rule with `precision_attrs`.
        has_tf32: Whether the back end can compute in TF32.

    Returns:
        The ones that are set, by name.
    """
    settings = {name: getattr(ctx.attr, name) for name in _CHOICES if getattr(ctx.attr, name, "")}
    for name, value in settings.items():
        if value not in _CHOICES[name]:
            fail("`{}` must be {} or None, got {}".format(name, ", ".join([repr(each) for each in _CHOICES[name]]), repr(value)))
    if settings.get("precision") == "tf32" and not has_tf32:
        fail('`precision = "tf32"` is for trt_engine, and for torch_aot_library with `device = "cuda"`')
    if len(settings) > 1:
        fail("Give `precision` or `quantize`, not both")
    if getattr(ctx.attr, "keep_float", []):
        if "quantize" not in settings:
            fail("`keep_float` needs `quantize`")
        settings["keep_float"] = ctx.attr.keep_float
    return settings
