// The options of `Artifact::generate`.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace torch_artifacts {

using Tokens = std::vector<int64_t>;

// The fields have the names and meanings that they have in transformers. One that is not set takes
// its value from the model's generation config.
struct GenerateOptions {
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> min_new_tokens;
  std::optional<bool> do_sample;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<int64_t> no_repeat_ngram_size;
  std::optional<int64_t> num_beams;  // It must be 1, since beam search cannot stream.
  std::optional<Tokens> eos_token_id;
  std::optional<uint32_t> seed;  // By default, each call draws other tokens.
  Tokens decoder_input_ids;      // How the output starts, for a model with an encoder.
};

// Gets each new token as soon as it is known. Returning false ends the generation.
using TokenCallback = std::function<bool(int64_t token)>;

// Also gets the index of the token's prompt. Returning false ends that prompt's generation alone.
using BatchTokenCallback = std::function<bool(size_t index, int64_t token)>;

}  // namespace torch_artifacts
