// The loop behind `Artifact::generate`.
#include "torch_artifacts/generation.h"

#include <algorithm>
#include <deque>
#include <map>

#include "torch_artifacts/artifact.h"
#include "torch_artifacts/decoder.h"
#include "torch_artifacts/json.h"
#include "torch_artifacts/sampling.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

constexpr char kDescription[] = "huggingface_task.json";
constexpr int kDescriptionFormatVersion = 1;
constexpr int64_t kDefaultNewTokens = 256;  // As in transformers' pipelines.

nlohmann::json description_of(const Artifact& artifact) {
  const auto asset = artifact.assets().find(kDescription);
  if (asset == artifact.assets().end()) {
    throw InputError(
        "this artifact is not from a huggingface_model, so it has no task. Call its methods");
  }
  nlohmann::json description = parse_json(asset->second);
  if (description.at("format_version") != kDescriptionFormatVersion) {
    throw LoadError(concat(kDescription, " has a later format version. Upgrade the runtime."));
  }
  if (description.at("context").is_null()) {
    throw InputError(concat("this artifact is for ", description.at("task").get<std::string>(),
                            ", and does not generate"));
  }
  return description;
}

template <typename T>
void assign(T& field, const nlohmann::json& value) {
  value.get_to(field);
}

template <typename T>
void assign(std::optional<T>& field, const nlohmann::json& value) {
  field = value.get<T>();
}

SamplingSettings settings_from(nlohmann::json config, const GenerateOptions& options) {
  SamplingSettings settings;
#define FROM_CONFIG(name)                                              \
  if (config.contains(#name)) assign(settings.name, config.at(#name)); \
  config.erase(#name)
#define FROM_CONFIG_OR_OPTIONS(name) \
  FROM_CONFIG(name);                 \
  if (options.name) settings.name = *options.name
  FROM_CONFIG_OR_OPTIONS(max_new_tokens);
  FROM_CONFIG_OR_OPTIONS(min_new_tokens);
  FROM_CONFIG_OR_OPTIONS(do_sample);
  FROM_CONFIG_OR_OPTIONS(temperature);
  FROM_CONFIG_OR_OPTIONS(top_k);
  FROM_CONFIG_OR_OPTIONS(top_p);
  FROM_CONFIG_OR_OPTIONS(min_p);
  FROM_CONFIG_OR_OPTIONS(repetition_penalty);
  FROM_CONFIG_OR_OPTIONS(no_repeat_ngram_size);
  FROM_CONFIG_OR_OPTIONS(num_beams);
  FROM_CONFIG_OR_OPTIONS(eos_token_id);
  FROM_CONFIG(max_length);
  FROM_CONFIG(min_length);
  FROM_CONFIG(pad_token_id);
  FROM_CONFIG(decoder_start_token_id);
  FROM_CONFIG(forced_bos_token_id);
  FROM_CONFIG(forced_eos_token_id);
  FROM_CONFIG(suppress_tokens);
  FROM_CONFIG(begin_suppress_tokens);
  FROM_CONFIG(bad_words_ids);
#undef FROM_CONFIG_OR_OPTIONS
#undef FROM_CONFIG
  if (!config.empty()) {
    throw InputError(concat(config.begin().key(),
                            " is in the model's generation config, but generate does not know it. "
                            "Remove it there, or use torch_artifacts.pipeline in Python"));
  }
  settings.check();
  return settings;
}

struct Sequence {
  size_t index;
  std::function<void()> encode;  // It is empty unless the model has an encoder.
  Tokens tokens;
  int64_t prompt_length, end;  // `end` is its greatest length.
  std::mt19937 random;
};

// One request, with a KV cache of its own.
class Generation {
 public:
  Generation(const Artifact& artifact, const GenerateOptions& options)
      : description_(description_of(artifact)),
        settings_(settings_from(description_.at("generation"), options)),
        options_(options),
        decoder_(artifact, description_.at("context")) {}

  bool takes_audio() const { return description_.at("modality") == "audio"; }

  void add_text(const Tokens& ids) {
    if (takes_audio()) throw InputError("a speech model needs generate_from_features");
    if (decoder_.has_encoder()) {
      add(decoder_prompt(), [this, &ids] { decoder_.encode(ids, settings_.pad_token_id); });
    } else if (options_.decoder_input_ids.empty()) {
      add(ids, nullptr);
    } else {
      throw InputError("decoder_input_ids is for a model with an encoder. Use input_ids");
    }
  }

  void add_audio(const Tensor& features) {
    add(decoder_prompt(), [this, &features] { decoder_.encode(features); });
  }

  // Decodes a sequence in each slot. When one ends, the next that waits takes its slot.
  // In a batch, a full context ends only that sequence, where it would otherwise be an error.
  std::vector<Tokens> run(const BatchTokenCallback& on_token, bool is_batch) {
    std::vector<Tokens> results(count_);
    std::map<int64_t, Sequence> running;
    while (!waiting_.empty() || !running.empty()) {
      for (int64_t slot = 0; slot < decoder_.slots() && !waiting_.empty(); ++slot) {
        if (running.count(slot)) continue;
        const Sequence& added = running.emplace(slot, std::move(waiting_.front())).first->second;
        waiting_.pop_front();
        decoder_.clear(slot);
        if (added.encode) added.encode();
      }
      std::map<int64_t, const Tokens*> sequences;
      for (const auto& [slot, each] : running) sequences[slot] = &each.tokens;
      for (auto& [slot, scores] : decoder_.logits_after(sequences)) {
        Sequence& each = running.at(slot);
        const bool is_last = std::ptrdiff_t(each.tokens.size()) == each.end - 1;
        constrain(scores, each.tokens, each.prompt_length, is_last, settings_);
        const int64_t token = each.tokens.emplace_back(pick(scores, settings_, each.random));
        results[each.index].push_back(token);
        const Tokens& ends = settings_.eos_token_id;
        const bool is_wanted = !on_token || on_token(each.index, token);
        const bool is_full =
            is_batch && each.tokens.size() > description_.at("context").get<size_t>();
        if (!is_wanted || is_last || is_full || std::count(ends.begin(), ends.end(), token)) {
          running.erase(slot);
        }
      }
    }
    return results;
  }

 private:
  void add(const Tokens& prompt, std::function<void()> encode) {
    const int64_t length = prompt.size();
    const int64_t count = std::min(most_new_tokens(length), INT64_MAX - length);
    decoder_.require_room(prompt);
    const size_t index = count_++;
    const std::mt19937 random(options_.seed ? *options_.seed + index : std::random_device()());
    if (count) waiting_.push_back({index, encode, prompt, length, length + count, random});
  }

  // Returns the tokens that the decoder starts with, after an encoder.
  Tokens decoder_prompt() const {
    Tokens prompt = options_.decoder_input_ids;
    const auto& start = settings_.decoder_start_token_id;
    if (start && (prompt.empty() || prompt[0] != *start)) prompt.insert(prompt.begin(), *start);
    return prompt;
  }

  int64_t most_new_tokens(int64_t prompt_length) const {
    if (settings_.max_new_tokens || !settings_.max_length) {
      return settings_.max_new_tokens.value_or(kDefaultNewTokens);
    }
    if (*settings_.max_length <= prompt_length) {
      throw InputError(concat("the prompt has ", prompt_length, " tokens, and max_length is ",
                              *settings_.max_length, ". Set max_new_tokens"));
    }
    return *settings_.max_length - prompt_length;
  }

  const nlohmann::json description_;
  const SamplingSettings settings_;
  const GenerateOptions& options_;
  Decoder decoder_;
  std::deque<Sequence> waiting_;
  size_t count_ = 0;
};

BatchTokenCallback without_index(const TokenCallback& on_token) {
  return [&on_token](size_t, int64_t token) { return !on_token || on_token(token); };
}

}  // namespace

Tokens Artifact::generate(const Tokens& input_ids, const GenerateOptions& options,
                          const TokenCallback& on_token) const {
  Generation generation(*this, options);
  generation.add_text(input_ids);
  return generation.run(without_index(on_token), /*is_batch=*/false).at(0);
}

std::vector<Tokens> Artifact::generate_batch(const std::vector<Tokens>& prompts,
                                             const GenerateOptions& options,
                                             const BatchTokenCallback& on_token) const {
  Generation generation(*this, options);
  for (const Tokens& prompt : prompts) generation.add_text(prompt);
  return generation.run(on_token, /*is_batch=*/true);
}

Tokens Artifact::generate_from_features(const Tensor& input_features,
                                        const GenerateOptions& options,
                                        const TokenCallback& on_token) const {
  Generation generation(*this, options);
  if (!generation.takes_audio() || options.decoder_input_ids.empty()) {
    throw InputError(
        "generate_from_features needs a speech model, and its start, language and task tokens in "
        "decoder_input_ids");
  }
  generation.add_audio(input_features);
  return generation.run(without_index(on_token), /*is_batch=*/false).at(0);
}

}  // namespace torch_artifacts
