// The loop behind `Artifact::generate`.
#include "torch_artifacts/generation.h"

#include <algorithm>

#include "torch_artifacts/artifact.h"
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

// One request, with a KV cache of its own.
class Generation {
 public:
  Generation(const Artifact& artifact, const GenerateOptions& options)
      : description_(description_of(artifact)),
        settings_(settings_from(description_.at("generation"), options)),
        context_(description_.at("context")),
        options_(options),
        instance_(artifact.new_instance()) {}

  bool takes_audio() const { return description_.at("modality") == "audio"; }

  bool has_encoder() const {
    const auto& methods = instance_.manifest().signature.methods;
    return std::any_of(methods.begin(), methods.end(),
                       [](const MethodSignature& each) { return each.name == "encode"; });
  }

  void encode(const Tensor& features) { call("encode", {features}); }

  void encode(Tokens source) {
    const Dim allowed = axis_range("encode", 1);
    const int64_t length = source.size(), padded = std::max(length, allowed.min);
    if (length == 0) throw InputError("the input has no tokens");
    if (length > allowed.max) {
      throw InputError(concat("the input has ", length, " tokens, but the artifact takes at most ",
                              allowed.max,
                              ". Shorten it, or raise `tokens` in the model's `dims`"));
    }
    Tokens mask(length, 1);
    mask.resize(padded, 0);
    source.resize(padded, settings_.pad_token_id);
    call("encode",
         {Tensor::view(source.data(), {1, padded}), Tensor::view(mask.data(), {1, padded})});
  }

  // Returns the tokens that the decoder starts with, after an encoder.
  Tokens decoder_prompt() const {
    Tokens prompt = options_.decoder_input_ids;
    const auto& start = settings_.decoder_start_token_id;
    if (start && (prompt.empty() || prompt[0] != *start)) prompt.insert(prompt.begin(), *start);
    return prompt;
  }

  Tokens run(Tokens tokens, const TokenCallback& on_token) {
    const int64_t prompt_length = tokens.size(), count = most_new_tokens(prompt_length);
    if (tokens.empty()) throw InputError("the prompt has no tokens");
    std::mt19937 random(options_.seed ? *options_.seed : std::random_device()());
    const Tokens& ends = settings_.eos_token_id;
    for (int64_t step = 0; step < count; ++step) {
      std::vector<float> scores = logits_after(tokens);
      constrain(scores, tokens, prompt_length, step == count - 1, settings_);
      const int64_t token = tokens.emplace_back(pick(scores, settings_, random));
      if ((on_token && !on_token(token)) || std::count(ends.begin(), ends.end(), token)) break;
    }
    return Tokens(tokens.begin() + prompt_length, tokens.end());
  }

 private:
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

  // Returns the logits of the next token. It computes only what the KV cache lacks.
  std::vector<float> logits_after(const Tokens& tokens) {
    const int64_t length = tokens.size();
    if (length > context_) {
      throw InputError(concat("the context is full: it holds ", context_,
                              " tokens, and this sequence has ", length,
                              ". Shorten the prompt, lower max_new_tokens, or raise `context` in "
                              "the model's `dims`"));
    }
    const Dim chunk = axis_range("prefill", 0);
    while (true) {
      const int64_t position = cached_, size = std::min(length - position, chunk.max);
      const bool is_prefill = size >= std::max<int64_t>(chunk.min, 2);
      const Tensor ids = Tensor::view(&tokens[position], is_prefill ? Shape{size} : Shape{});
      const Tensor logits =
          call(is_prefill ? "prefill" : "decode", {ids, Tensor::view(&position, {})});
      cached_ += ids.numel();
      if (cached_ == length) return logits.to_vector<float>();
    }
  }

  Tensor call(const char* method, std::vector<Tensor> inputs) const {
    for (Tensor& input : inputs) input = input.to(instance_.device());
    return instance_.method(method)(inputs).at(0);
  }

  // Returns the lengths that an axis of the method's first input may have.
  Dim axis_range(const char* method, int index) const {
    const Axis& axis = instance_.method(method).signature().inputs.at(0).shape.at(index);
    if (axis.dim.empty()) return {axis.offset, axis.offset, axis.offset};
    return instance_.manifest().signature.dims.at(axis.dim);
  }

  const nlohmann::json description_;
  const SamplingSettings settings_;
  const int64_t context_;
  const GenerateOptions& options_;
  const Artifact instance_;
  int64_t cached_ = 0;  // How many tokens the KV cache holds.
};

}  // namespace

Tokens Artifact::generate(const Tokens& input_ids, const GenerateOptions& options,
                          const TokenCallback& on_token) const {
  Generation generation(*this, options);
  if (generation.takes_audio()) throw InputError("a speech model needs generate_from_features");
  if (generation.has_encoder()) {
    generation.encode(input_ids);
    return generation.run(generation.decoder_prompt(), on_token);
  }
  if (!options.decoder_input_ids.empty()) {
    throw InputError("decoder_input_ids is for a model with an encoder. Use input_ids");
  }
  return generation.run(input_ids, on_token);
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
  generation.encode(input_features);
  return generation.run(generation.decoder_prompt(), on_token);
}

}  // namespace torch_artifacts
