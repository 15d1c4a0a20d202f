"""Divides a consumer's lock among the SDK's repositories of wheels."""

# These groups stay apart, so that each is fetched only when needed. Other packages join torch. A lock that has
# a group's first package replaces the group, and must then have the others too.
_BACKENDS = {
    "executorch": ["executorch"],
    "tensorrt_rtx": ["torch_tensorrt_rtx", "tensorrt_rtx_cu13_bindings", "tensorrt_rtx_cu13_libs"],
    "tvm": ["apache_tvm", "apache_tvm_ffi"],
}
_NUMPY_GROUP = ["numpy", "typing_extensions"]
_CUDA_PREFIXES = ("cuda_", "nvidia_cu", "nvidia_nccl", "nvidia_nv")  # torch_provision/wheels.py has the same test.
_WITHOUT_WHEEL = ["tensorrt_rtx", "tensorrt_rtx_cu13"]  # They only rename the bindings.
_BUILT_FOR_ONE_TORCH = ["executorch", "tensorrt_rtx"]
_BYTE_ORDER_MARK = "\357\273\277"
_REQUIRED = ["numpy", "safetensors", "torch"]
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789_"

def parse_lock(text):
    """Reads a requirements file.

    Args:
        text: Its content.

    Returns:
        A struct: `options`, the lines that name no package; and `packages`, the lines of each
        package by its name as a label has it.
    """
    options, packages = [], {}
    for line in text.replace("\r\n", "\n").replace("\\\n", " ").split("\n"):
        line = line.removeprefix(_BYTE_ORDER_MARK).strip()
        spelt = line.lower().replace("-", "_").replace(".", "_")
        name = spelt.removesuffix(spelt.lstrip(_NAME_CHARACTERS))

        # The installer judges what names no package, such as a path.
        if line and not line[0].isalnum() and not line.startswith("#"):
            options.append(line)
        elif name and name not in _WITHOUT_WHEEL:
            packages.setdefault(name, []).append(line)
    return struct(options = options, packages = packages)

def group_of(package, own):
    """Decides which group installs a package.

    Args:
        package: Its name, as a label has it.
        own: The consumer's parsed lock.

    Returns:
        The group's name.
    """
    if package in _NUMPY_GROUP:
        return "numpy"
    if package == "triton" or package.startswith(_CUDA_PREFIXES):
        return "cuda"
    groups = [group for group, names in _BACKENDS.items() if package in names and names[0] in own.packages]
    return groups[0] if groups else "torch"

def _torch_release(lock):
    return ".".join(lock.packages["torch"][0].partition("==")[2].split(" ")[0].split(".")[:2])

def requirements_for(group, own, ours):
    """Decides what one repository installs.

    Args:
        group: The repository's group of wheels.
        own: The consumer's parsed lock.
        ours: The SDK's parsed lock of torch.

    Returns:
        A struct with `requirements`, the text to install; or `problem`, why the group cannot be
        used; or neither, if the SDK's lock of the group serves.
    """
    for name in _REQUIRED:
        if name not in own.packages:
            fail("The lock of `torch_export.sdk` lacks {}. It must be a requirements file in UTF-8, with {}.".format(name, ", ".join(_REQUIRED)))
    lines = [line for name, entries in own.packages.items() if group_of(name, own) == group for line in entries]
    if group == "cuda":
        if not lines:
            return struct(requirements = None, problem = "A GPU target needs torch's CUDA packages, but the lock of `torch_export.sdk` has a torch for CPUs alone.")
        lines += own.packages["torch"]
    lacking = [name.replace("_", "-") for name in _BACKENDS.get(group, []) if name not in own.packages]
    if lines and lacking:
        return struct(requirements = None, problem = "Add {} to the lock of `torch_export.sdk`.".format(" and ".join(lacking)))
    if lines:
        return struct(requirements = "\n".join(own.options + lines + [""]), problem = None)
    problem = None
    if group in _BUILT_FOR_ONE_TORCH and _torch_release(own) != _torch_release(ours):
        problem = "The SDK's {0} is built for torch {1}, but the lock of `torch_export.sdk` has torch {2}. Add the matching {0} to the lock.".format(
            _BACKENDS[group][0].replace("_", "-"),
            _torch_release(ours),
            _torch_release(own),
        )
    return struct(requirements = None, problem = problem)
