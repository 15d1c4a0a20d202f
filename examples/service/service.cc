// Answers each line of rents, sizes and distances with the best flat and its score.

#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "ranker.h"

namespace {

void answer(const Ranker& ranker, const std::string& request) {
  std::istringstream words(request);
  std::vector<float> numbers;
  for (float number; !(words >> std::ws).eof(); numbers.push_back(number)) {
    if (!(words >> number)) throw std::invalid_argument("give three numbers for each flat");
  }
  if (numbers.size() % 3) throw std::invalid_argument("give three numbers for each flat");

  const int64_t flats = numbers.size() / 3;
  const Ranker::ForwardOutputs result = ranker.forward({{numbers.data(), {flats, 3}}});
  const int64_t best = *result.best.data();
  std::cout << best << " " << std::fixed << std::setprecision(3) << result.scores.to_vector()[best]
            << std::endl;
}

}  // namespace

// An optional argument names a folder to load the model from, instead of the runfiles.
int main(int argc, char** argv) try {
  const Ranker ranker = argc > 1 ? Ranker::load_from(argv[1]) : Ranker::load();
  for (std::string request; std::getline(std::cin, request);) {
    try {
      answer(ranker, request);
    } catch (const std::invalid_argument& error) {
      std::cout << "error: " << error.what() << std::endl;
    }
  }
} catch (const torch_artifacts::LoadError& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
