// Prints what `generate` gives, for a test to compare with Python's tokens.
// Usage: generate ARTIFACT [NAME=NUMBER]... [TOKEN]...
// A token of -1 separates the prompts of a batch, and their results.
#include <iostream>
#include <string>
#include <utility>

#include "torch_artifacts/artifact.h"

int main(int count, char** arguments) try {
  torch_artifacts::GenerateOptions options;
  std::vector<torch_artifacts::Tokens> prompts(1);
  torch_artifacts::Tokens streamed;
  size_t stop_after = 0;
  for (int index = 2; index < count; ++index) {
    const std::string word = arguments[index], name = word.substr(0, word.find('='));
    const double value = std::stod(word.substr(word.find('=') + 1));
    if (name == word && value < 0) prompts.emplace_back();
    if (name == word && value >= 0) prompts.back().push_back(value);
    if (name == "eos_token_id") options.eos_token_id = torch_artifacts::Tokens(1, value);
    if (name == "stop_after") stop_after = value;
#define OPTION(field) \
  if (name == #field) options.field = value
    OPTION(max_new_tokens);
    OPTION(min_new_tokens);
    OPTION(do_sample);
    OPTION(temperature);
    OPTION(top_k);
    OPTION(top_p);
    OPTION(min_p);
    OPTION(repetition_penalty);
    OPTION(no_repeat_ngram_size);
    OPTION(num_beams);
    OPTION(seed);
  }
  const auto artifact = torch_artifacts::load(arguments[1]);
  if (prompts.size() > 1) {
    const char* separator = "";
    for (const auto& tokens : artifact.generate_batch(prompts, options)) {
      std::cout << std::exchange(separator, "-1 ");
      for (const int64_t token : tokens) std::cout << token << ' ';
    }
    return 0;
  }
  const auto tokens = artifact.generate(prompts[0], options, [&](int64_t token) {
    streamed.push_back(token);
    return streamed.size() != stop_after;
  });
  for (const int64_t token : tokens) std::cout << token << ' ';
  return tokens != streamed;
} catch (const torch_artifacts::InputError& error) {
  std::cout << "InputError: " << error.what();
}
