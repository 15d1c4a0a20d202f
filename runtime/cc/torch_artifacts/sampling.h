// Picks the next token from the logits, by the rules of transformers' generation config.
// tasks/sampling.py does the same, so that a seed gives the same tokens in Python.
#pragma once

#include <optional>
#include <random>
#include <vector>

#include "torch_artifacts/generation.h"

namespace torch_artifacts {

struct SamplingSettings {
  // Throws InputError if a value is out of its range.
  void check() const;

  std::optional<int64_t> max_new_tokens, max_length, min_new_tokens;
  int64_t min_length = 0;
  bool do_sample = false;
  double temperature = 1;
  int64_t top_k = 50;
  double top_p = 1, min_p = 0, repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0, num_beams = 1, pad_token_id = 0;
  std::optional<int64_t> decoder_start_token_id, forced_bos_token_id;
  Tokens eos_token_id, forced_eos_token_id, suppress_tokens, begin_suppress_tokens;
  std::vector<Tokens> bad_words_ids;
};

// Applies penalties, bans and forced tokens to the logits of the token that follows `tokens`.
void constrain(std::vector<float>& scores, const Tokens& tokens, int64_t prompt_length,
               bool is_last, const SamplingSettings& settings);

// Returns the best token, or one that is drawn with temperature, top-k, top-p and min-p.
int64_t pick(const std::vector<float>& scores, const SamplingSettings& settings,
             std::mt19937& random);

}  // namespace torch_artifacts
