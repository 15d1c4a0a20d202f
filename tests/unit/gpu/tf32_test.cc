// Tests the TF32 switches during and after a call. They exist even without a GPU.

#include "torch_artifacts/backends/tf32.h"

#include <gtest/gtest.h>

namespace torch_artifacts {
namespace {

bool matmul_uses_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

TEST(Tf32Scope, HoldsUntilTheLastCallEndsAndThenRestores) {
  ASSERT_TRUE(at::globalContext().allowTF32CuDNN());
  {
    const Tf32Scope outer(false);
    {
      const Tf32Scope inner(false);
    }
    EXPECT_FALSE(at::globalContext().allowTF32CuDNN());
  }
  {
    const Tf32Scope scope(true);
    EXPECT_TRUE(matmul_uses_tf32() && at::globalContext().allowTF32CuBLAS());
  }
  EXPECT_TRUE(at::globalContext().allowTF32CuDNN());
  EXPECT_FALSE(matmul_uses_tf32());
}

}  // namespace
}  // namespace torch_artifacts
