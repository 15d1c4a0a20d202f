// Prints the throughput of two threads that call an artifact, as a multiple of one thread's.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "torch_artifacts/artifact.h"

namespace {

using namespace torch_artifacts;
using Clock = std::chrono::steady_clock;

constexpr int kTurns = 9;
constexpr std::chrono::milliseconds kTimePerTurn{500};

double calls_per_second(const Artifact& artifact, const std::vector<Tensor>& inputs, int callers) {
  const Clock::time_point start = Clock::now();
  std::atomic<int> calls = 0;
  std::vector<std::thread> threads;
  for (int caller = 0; caller < callers; ++caller) {
    threads.emplace_back([&] {
      for (; Clock::now() < start + kTimePerTurn; ++calls) artifact(inputs);
    });
  }
  for (std::thread& thread : threads) thread.join();
  return calls / std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return std::fputs("Give the manifest of an artifact of MiniLM.\n", stderr), 2;
  const Artifact artifact = load(arguments[1], {"", 1});
  const std::vector<int64_t> ones(64, 1);
  const std::vector<Tensor> inputs(3, Tensor::view(ones.data(), {1, 64}));
  calls_per_second(artifact, inputs, 2);
  std::vector<double> ratios;
  for (int turn = 0; turn < kTurns; ++turn) {
    const double two = calls_per_second(artifact, inputs, 2);
    ratios.push_back(two / calls_per_second(artifact, inputs, 1));
  }
  std::sort(ratios.begin(), ratios.end());
  std::printf("%f\n", ratios[kTurns / 2]);
}
