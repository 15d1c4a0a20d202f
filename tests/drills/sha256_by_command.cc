// The two functions of libmd that the runtime calls. The SDK has that library only for x86-64.

#include <sha2.h>

#include <cstdio>
#include <fstream>
#include <string>

#include "torch_artifacts/scratch.h"

char* SHA256File(const char* path, char* digest) {
  setenv("HASHED", path, 1);
  FILE* output = popen("sha256sum <\"$HASHED\"", "r");
  char* result = fgets(digest, SHA256_DIGEST_STRING_LENGTH, output);
  return pclose(output) == 0 ? result : nullptr;
}

char* SHA256Data(const uint8_t* data, size_t size, char* digest) {
  const torch_artifacts::Scratch scratch;
  const std::string path = scratch.write(
      "data", [&](std::ostream& file) { file.write(reinterpret_cast<const char*>(data), size); });
  return SHA256File(path.c_str(), digest);
}
