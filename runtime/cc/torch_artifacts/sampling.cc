#include "torch_artifacts/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

void set(std::vector<float>& scores, const Tokens& tokens, float value) {
  for (const int64_t token : tokens) {
    if (static_cast<uint64_t>(token) < scores.size()) scores[token] = value;
  }
}

// Bans the last token of the sequence, if `tokens` ends with all of its others.
void ban_completion(std::vector<float>& scores, const Tokens& tokens, const int64_t* sequence,
                    size_t size) {
  if (size == 0 || size - 1 > tokens.size()) return;
  if (std::equal(sequence, sequence + size - 1, tokens.end() - (size - 1))) {
    set(scores, {sequence[size - 1]}, kBanned);
  }
}

// Returns a number in [0, 1), from the same bits as NumPy's RandomState.random_sample.
double uniform(std::mt19937& random) {
  const uint64_t high = random() >> 5, low = random() >> 6;
  return std::ldexp(static_cast<double>(high << 26 | low), -53);
}

}  // namespace

void SamplingSettings::check() const {
  if (std::min({max_new_tokens.value_or(0), min_new_tokens.value_or(0), top_k,
                no_repeat_ngram_size}) < 0) {
    throw InputError(
        "max_new_tokens, min_new_tokens, top_k and no_repeat_ngram_size must not be negative");
  }
  if (do_sample && !(temperature > 0 && std::isfinite(temperature))) {
    throw InputError("temperature must be above 0. For greedy search, set do_sample to false");
  }
  if (!(0 <= top_p && top_p <= 1 && 0 <= min_p && min_p <= 1)) {
    throw InputError("top_p and min_p must be between 0 and 1");
  }
  if (!(repetition_penalty > 0 && std::isfinite(repetition_penalty))) {
    throw InputError("repetition_penalty must be above 0");
  }
  if (num_beams != 1) {
    throw InputError(
        concat("num_beams is ", num_beams, ", but beam search cannot stream. Set num_beams to 1"));
  }
}

void constrain(std::vector<float>& scores, const Tokens& tokens, int64_t prompt_length,
               bool is_last, const SamplingSettings& settings) {
  const int64_t length = tokens.size();
  const Tokens& ends = settings.eos_token_id;
  if (const float penalty = settings.repetition_penalty; penalty != 1) {
    for (const int64_t token : std::set<int64_t>(tokens.begin(), tokens.end())) {
      if (static_cast<uint64_t>(token) >= scores.size()) continue;
      scores[token] = scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty;
    }
  }
  for (const Tokens& words : settings.bad_words_ids) {
    if (words.size() == 1 && std::count(ends.begin(), ends.end(), words[0])) continue;
    ban_completion(scores, tokens, words.data(), words.size());
  }
  const int64_t size = settings.no_repeat_ngram_size;
  for (int64_t start = 0; size && start <= length - size; ++start) {
    ban_completion(scores, tokens, &tokens[start], size);
  }
  const auto& least = settings.min_new_tokens;
  if (least ? length - prompt_length < *least : length < settings.min_length) {
    set(scores, ends, kBanned);
  }

  const auto& first = settings.forced_bos_token_id;
  Tokens forced = is_last ? settings.forced_eos_token_id : Tokens();
  if (forced.empty() && first && length == 1) forced.push_back(*first);
  if (!forced.empty()) {
    std::fill(scores.begin(), scores.end(), kBanned);
    set(scores, forced, 0);
  }
  set(scores, settings.suppress_tokens, kBanned);
  if (length == prompt_length + (prompt_length == 1 && first)) {
    set(scores, settings.begin_suppress_tokens, kBanned);
  }
}

int64_t pick(const std::vector<float>& scores, const SamplingSettings& settings,
             std::mt19937& random) {
  const auto best = std::max_element(scores.begin(), scores.end());
  const auto is_nan = [](float score) { return std::isnan(score); };
  if (!std::isfinite(*best) || std::any_of(scores.begin(), scores.end(), is_nan)) {
    throw InputError("no token can follow: the settings ban all, or the logits are not finite");
  }
  if (!settings.do_sample) return best - scores.begin();

  float least = kBanned;
  if (0 < settings.top_k && static_cast<size_t>(settings.top_k) < scores.size()) {
    std::vector<float> ranked = scores;
    std::nth_element(ranked.begin(), ranked.end() - settings.top_k, ranked.end());
    least = *(ranked.end() - settings.top_k);
  }
  Tokens tokens;
  for (size_t token = 0; token < scores.size(); ++token) {
    if (scores[token] >= least) tokens.push_back(token);
  }
  std::stable_sort(tokens.begin(), tokens.end(),
                   [&](int64_t a, int64_t b) { return scores[a] > scores[b]; });

  // The best token has weight 1, so min_p applies to the weights as they are.
  std::vector<double> totals;
  size_t count = 0;
  for (const int64_t token : tokens) {
    const double weight = std::exp((double{scores[token]} - *best) / settings.temperature);
    totals.push_back(weight + (totals.empty() ? 0 : totals.back()));
    count += weight >= settings.min_p;
  }
  const auto reaching = [&](double total) -> size_t {
    return std::lower_bound(totals.begin(), totals.end(), total) - totals.begin();
  };
  count = std::min(count, reaching(settings.top_p * totals.back()) + 1);
  return tokens[reaching(uniform(random) * totals[count - 1])];
}

}  // namespace torch_artifacts
