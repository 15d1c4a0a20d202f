// Runs a generator's `encode`, `prefill` and `decode`, for the sequences in its KV cache.
#pragma once

#include <map>
#include <vector>

#include "torch_artifacts/artifact.h"

namespace torch_artifacts {

// Owns an instance of the artifact, and knows how many tokens each slot of its KV cache holds.
class Decoder {
 public:
  Decoder(const Artifact& artifact, int64_t context);

  int64_t slots() const { return batch_.max; }
  bool has_encoder() const;

  void encode(const Tensor& features) const;
  void encode(Tokens source, int64_t pad_token_id) const;

  // Throws InputError unless a slot can hold these tokens.
  void require_room(const Tokens& tokens) const;

  // Makes a slot ready for another sequence.
  void clear(int64_t slot) { cached_.at(slot) = 0; }

  // Returns the logits of each slot's next token. Each sequence must extend what its slot holds.
  std::map<int64_t, std::vector<float>> logits_after(
      const std::map<int64_t, const Tokens*>& sequences);

 private:
  // Passes as many of the inputs as the method takes, and returns its first output.
  Tensor call(const char* method, std::vector<Tensor> inputs) const;

  // Returns the lengths that an axis of the method's first input may have.
  Dim axis_range(const char* method, int index) const;

  const Artifact instance_;
  const int64_t context_;
  const bool is_batched_;
  const Dim batch_, chunk_;
  std::vector<int64_t> cached_;
};

}  // namespace torch_artifacts
