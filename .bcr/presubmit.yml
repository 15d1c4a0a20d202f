bcr_test_module:
  module_path: examples/service
  matrix:
    platform: [ubuntu2204]
    bazel: [7.x, 9.x]
  tasks:
    service:
      name: Build and test the example service
      platform: ${{ platform }}
      bazel: ${{ bazel }}
      test_targets: ["//..."]
