// Measures the C++ runtime's overhead per call, by calling a back end that does nothing.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <memory>
#include <vector>

#include "torch_artifacts/artifact.h"
#include "torch_artifacts/backend.h"

namespace {

using namespace torch_artifacts;

constexpr int kRounds = 51;
constexpr int kCallsPerRound = 20000;

class NoOp : public Program, public Session {
 public:
  std::unique_ptr<Session> new_session() const override { return std::make_unique<NoOp>(); }
  std::vector<Tensor> run(const MethodSignature&, const std::vector<Tensor>&) override {
    return {};
  }
  void reset() override {}
  State snapshot() const override { return {}; }
  void restore(const State&) override {}
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return std::fputs("Give the path of linear_aoti.pt2.\n", stderr), 2;
  register_backend("aoti", [](const LoadRequest&) {
    return std::unique_ptr<Program>(std::make_unique<NoOp>());
  });
  const Artifact artifact = load(arguments[1]);
  float values[] = {1, 2, 3, 4};
  const std::vector<Tensor> inputs = {Tensor::view(values, {1, 4})};

  std::vector<double> microseconds;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCallsPerRound; ++call) artifact(inputs);
    const std::chrono::duration<double, std::micro> all = std::chrono::steady_clock::now() - start;
    microseconds.push_back(all.count() / kCallsPerRound);
  }
  std::sort(microseconds.begin(), microseconds.end());
  std::printf("C++: %.2f us a call\n", microseconds[kRounds / 2]);
}
