name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  gate:
    runs-on: [self-hosted, linux, x64, cpu]
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  # The slow tests of own_python_test go through Python 3.11, 3.12 and 3.13, and pip.parse.
  consumers:
    strategy:
      fail-fast: false
      matrix:
        bazel: [7, 8, 9]
    runs-on: [self-hosted, linux, x64, cpu]
    env:
      TORCH_EXPORT_MODULES: registry
    steps:
      - uses: actions/checkout@v4
      - run: >-
          tools/bazel test //tests/end_to_end:on_bazel_${{ matrix.bazel }}
          //tests/end_to_end:own_python_test_on_bazel_${{ matrix.bazel }}_slow
