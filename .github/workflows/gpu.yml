# A cheap machine builds all that it can into a cache. The GPU runner then does only what was skipped.
#
# Set the variable CUDA_ARCH to the runner's compute capability, such as 89, and the secret
# BAZEL_REMOTE_CACHE to the cache's address. Without the variable, this does not run.
name: GPU

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  # Both jobs must build with the same flags, or they would share nothing.
  CUDA_ARCH: ${{ vars.CUDA_ARCH }}
  REMOTE_CACHE: ${{ secrets.BAZEL_REMOTE_CACHE }}

jobs:
  build:
    if: vars.CUDA_ARCH != ''
    runs-on: [self-hosted, linux, x64, cpu]
    steps:
      - uses: actions/checkout@v4
      - run: tools/bazel test //... --remote_cache="$REMOTE_CACHE" --//rules/settings:cuda_archs="$CUDA_ARCH"

  gpu:
    needs: build
    runs-on: [self-hosted, linux, x64, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: tools/bazel test //... --remote_cache="$REMOTE_CACHE" --//rules/settings:cuda_archs="$CUDA_ARCH" --config=gpu
