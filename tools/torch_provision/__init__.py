"""Installs Bazel, the SDK and the linters from their locks, with only python3 and pip.

tools/provision.py starts `launcher`, `sdk`, `lint` or `update_locks`. They install packages through
`conda` and `wheels`, whose installers come from `bootstrap`, into the folders of `cache`.
"""
