"""Macros for the BUILD file of a repository that holds a group of wheels."""

load("@rules_python//python:py_library.bzl", "py_library")
load(":folder.bzl", "sdk_folder")

def wheels(name = "wheels", deps = []):
    sdk_folder(name = "folder", srcs = ["identity", "root"])
    py_library(name = name, data = [":folder"], imports = ["root"], deps = deps, visibility = ["//visibility:public"])

def wheel_version(package):
    (metadata,) = native.glob(["root/{}-*.dist-info/METADATA".format(package)])
    return metadata.removesuffix(".dist-info/METADATA").rpartition("-")[2]
