// A program with a CPU runtime first among its deps, and CUDA's runtime library after it.

#include <gtest/gtest.h>

extern "C" int cudaRuntimeGetVersion(int* version);

TEST(WithCuda, GetsTheRealLibraryAndNoPlaceholder) {
  int version = 0;
  EXPECT_EQ(cudaRuntimeGetVersion(&version), 0);
  EXPECT_GE(version, 13000);
}
