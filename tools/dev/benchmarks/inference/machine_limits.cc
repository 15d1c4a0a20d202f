// Prints this machine's float32 FLOP/s and its bytes/s from memory, on the given number of threads.

#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

constexpr int kChains = 12;  // With this many independent sums, no FMA waits for another.
constexpr long kSteps = 20'000'000;
constexpr size_t kFloatsPerThread = size_t{1} << 26;  // This is far more than any cache holds.
volatile float sink = 1;

template <typename Vector>
__attribute__((always_inline)) inline double multiply_add() {
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + sink;
  const Vector half = Vector{} + sink / 2;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * half + half;
  }
  for (const Vector& sum : sums) sink = sum[0];
  return 2.0 * kSteps * kChains * sizeof(Vector) / sizeof(float);
}

__attribute__((target("avx2,fma"))) double with_avx2() { return multiply_add<__m256>(); }
__attribute__((target("avx512f"))) double with_avx512() { return multiply_add<__m512>(); }

__attribute__((target("avx2"))) double read(const std::vector<float>& numbers) {
  __m256 bits{};
  for (size_t at = 0; at < numbers.size(); at += 8) {
    bits = _mm256_or_ps(bits, _mm256_loadu_ps(&numbers[at]));
  }
  sink = bits[0];
  return numbers.size() * sizeof(float);
}

// Returns the best rate of several runs. `work` takes a thread's number, and returns its amount.
template <typename Work>
double best_rate(int threads, Work work) {
  double best = 0;
  for (int run = 0; run < 10; ++run) {
    std::vector<double> amounts(threads);
    std::vector<std::thread> running;
    const auto start = std::chrono::steady_clock::now();
    for (int n = 0; n < threads; ++n) running.emplace_back([&, n] { amounts[n] = work(n); });
    for (std::thread& each : running) each.join();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, amounts[0] * threads / time.count());
  }
  return best;
}

}  // namespace

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]);
  const auto arithmetic = __builtin_cpu_supports("avx512f") ? with_avx512 : with_avx2;
  const std::vector<std::vector<float>> memory(threads, std::vector<float>(kFloatsPerThread, 1));
  std::printf("%g %g\n", best_rate(threads, [&](int) { return arithmetic(); }),
              best_rate(threads, [&](int n) { return read(memory[n]); }));
}
