#include "torch_artifacts/decoder.h"

#include <algorithm>

#include "torch_artifacts/text.h"

namespace torch_artifacts {

Decoder::Decoder(const Artifact& artifact, int64_t context)
    : instance_(artifact.new_instance()),
      context_(context),
      is_batched_(!artifact.method("decode").signature().inputs.at(0).shape.empty()),
      batch_(is_batched_ ? axis_range("decode", 0) : Dim{1, 1, 1}),
      chunk_(axis_range("prefill", 0)),
      cached_(batch_.max) {}

bool Decoder::has_encoder() const {
  const auto& methods = instance_.manifest().signature.methods;
  return std::any_of(methods.begin(), methods.end(),
                     [](const MethodSignature& each) { return each.name == "encode"; });
}

void Decoder::encode(const Tensor& features) const { call("encode", {features}); }

void Decoder::encode(Tokens source, int64_t pad_token_id) const {
  const Dim allowed = axis_range("encode", 1);
  const int64_t length = source.size(), padded = std::max(length, allowed.min);
  if (length == 0) throw InputError("the input has no tokens");
  if (length > allowed.max) {
    throw InputError(concat("the input has ", length, " tokens, but the artifact takes at most ",
                            allowed.max, ". Shorten it, or raise `tokens` in the model's `dims`"));
  }
  Tokens mask(length, 1);
  mask.resize(padded, 0);
  source.resize(padded, pad_token_id);
  call("encode",
       {Tensor::view(source.data(), {1, padded}), Tensor::view(mask.data(), {1, padded})});
}

void Decoder::require_room(const Tokens& tokens) const {
  const int64_t length = tokens.size();
  if (length == 0) throw InputError("the prompt has no tokens");
  if (length > context_) {
    throw InputError(concat("the context is full: it holds ", context_,
                            " tokens, and this sequence has ", length,
                            ". Shorten the prompt, lower max_new_tokens, or raise `context` in "
                            "the model's `dims`"));
  }
}

std::map<int64_t, std::vector<float>> Decoder::logits_after(
    const std::map<int64_t, const Tokens*>& sequences) {
  std::map<int64_t, std::vector<float>> logits;
  for (const auto& [slot, tokens] : sequences) {
    require_room(*tokens);
    for (int64_t& at = cached_.at(slot);;) {
      const int64_t size = std::min<int64_t>(tokens->size() - at, chunk_.max);
      if (size < std::max<int64_t>(chunk_.min, 2)) break;
      const Tensor ids = Tensor::view(&(*tokens)[at], {size});
      logits[slot] =
          call("prefill", {ids, Tensor::view(&at, {}), Tensor::view(&slot, {})}).to_vector<float>();
      at += size;
    }
  }
  while (true) {
    Tokens ids, positions, slots;
    for (const auto& [slot, tokens] : sequences) {
      if (cached_[slot] == int64_t(tokens->size())) continue;
      ids.push_back((*tokens)[cached_[slot]]);
      positions.push_back(cached_[slot]++);
      slots.push_back(slot);
    }
    if (slots.empty()) return logits;
    // A batch below the artifact's smallest repeats an item, which then writes the same twice.
    const int64_t size = std::max<int64_t>(slots.size(), batch_.min);
    std::vector<Tensor> inputs;
    for (Tokens* each : {&ids, &positions, &slots}) {
      each->resize(size, each->front());
      inputs.push_back(Tensor::view(each->data(), is_batched_ ? Shape{size} : Shape{}));
    }
    const std::vector<float> all = call("decode", inputs).to_vector<float>();
    const int64_t vocabulary = all.size() / size;
    for (int64_t item = 0; item < size; ++item) {
      logits[slots[item]].assign(&all[item * vocabulary], &all[item * vocabulary] + vocabulary);
    }
  }
}

Tensor Decoder::call(const char* method, std::vector<Tensor> inputs) const {
  const size_t count = std::min(inputs.size(), instance_.method(method).signature().inputs.size());
  inputs.erase(inputs.begin() + count, inputs.end());
  for (Tensor& input : inputs) input = input.to(instance_.device());
  return instance_.method(method)(inputs).at(0);
}

Dim Decoder::axis_range(const char* method, int index) const {
  const Axis& axis = instance_.method(method).signature().inputs.at(0).shape.at(index);
  if (axis.dim.empty()) return {axis.offset, axis.offset, axis.offset};
  return instance_.manifest().signature.dims.at(axis.dim);
}

}  // namespace torch_artifacts
