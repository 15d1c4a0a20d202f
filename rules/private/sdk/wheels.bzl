"""Macros for the BUILD file of a repository that holds a group of wheels."""

load("@rules_python//python:py_library.bzl", "py_library")
load(":folder.bzl", "sdk_folder")

def wheels(name = "wheels", deps = [], imports = ["root"]):
    sdk_folder(name = "folder", srcs = ["identity", "root"])
    py_library(name = name, data = [":folder"], imports = imports, deps = deps, visibility = ["//visibility:public"])

def cuda_root():
    """Returns the import root of the whole torch for this repository's Python, relative to this repository."""
    start, _, end = native.repository_name().lstrip("@").rpartition("wheels_torch")
    return "../{}wheels_cuda{}/root".format(start, end)

def part_of_wheels(name, patterns, deps = []):
    """Declares a library with only some files and folders of the wheels, for smaller runfiles.

    Args:
        name: The library's name.
        patterns: Patterns for paths below `root`.
        deps: As for `py_library`.
    """
    entries = native.glob(["root/" + each for each in patterns], exclude_directories = 0, allow_empty = True)
    sdk_folder(name = name + "_files", srcs = ["identity"] + entries, whole = ":folder")
    py_library(name = name, data = [name + "_files"], imports = ["root"], deps = deps, visibility = ["//visibility:public"])

def wheel_version(package):
    (metadata,) = native.glob(["root/{}-*.dist-info/METADATA".format(package)])
    return metadata.removesuffix(".dist-info/METADATA").rpartition("-")[2]
