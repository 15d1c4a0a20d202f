// Lets a C++ compiler compile TVM's CUDA source, and runs it on the CPU one block at a time.
#ifndef TESTS_GPU_SIMULATED_KERNELS_H_
#define TESTS_GPU_SIMULATED_KERNELS_H_

#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define alignas(bytes)
#define CUDART_INF_F INFINITY
#define CUDART_INF double(INFINITY)
#define CUDART_NAN_F NAN
#define CUDART_NAN double(NAN)

using half = _Float16;
using uchar = unsigned char;

inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

inline struct {
  unsigned x;
} blockIdx, threadIdx;

namespace simulation {

// Each thread of a block has a stack, and runs until its next barrier. They take turns from last
// to first in every other round, so that a missing barrier gives a wrong result either way.
inline struct Thread {
  sigjmp_buf resume;
  bool is_done;
  char stack[1 << 18];
} threads[256];
inline sigjmp_buf scheduler;
inline void (*body)();
inline unsigned long rounds;

inline void yield() {
  if (!sigsetjmp(threads[threadIdx.x].resume, 0)) siglongjmp(scheduler, 1);
}

inline void thread_main() {
  for (;;) {
    yield();
    body();
    threads[threadIdx.x].is_done = true;
  }
}

[[gnu::noinline]] inline void resume(Thread& thread) {
  if (!sigsetjmp(scheduler, 0)) siglongjmp(thread.resume, 1);
}

inline const bool started = [] {
  for (threadIdx.x = 0; threadIdx.x < 256; ++threadIdx.x) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {threads[threadIdx.x].stack, 0, sizeof(Thread::stack)};
    makecontext(&context, thread_main, 0);
    if (!sigsetjmp(scheduler, 0)) setcontext(&context);
  }
  return true;
}();

inline void run_block(unsigned count) {
  for (unsigned done = 0; done < count; ++rounds) {
    for (unsigned turn = 0; turn < count; ++turn) {
      threadIdx.x = rounds % 2 ? count - 1 - turn : turn;
      resume(threads[threadIdx.x]);
      done += std::exchange(threads[threadIdx.x].is_done, false);
    }
    if (done && done < count) abort();  // Some wait at a barrier that the others never reach.
  }
}

template <auto kKernel, typename... Parameters, size_t... kNumbers>
void call(void (*)(Parameters...), void** arguments, std::index_sequence<kNumbers...>) {
  kKernel(*static_cast<Parameters*>(arguments[kNumbers])...);
}

template <auto kKernel, typename... Parameters>
void launch(void (*)(Parameters...), unsigned blocks, unsigned count, void** given) {
  static void** arguments;
  arguments = given;
  body = [] { call<kKernel>(kKernel, arguments, std::index_sequence_for<Parameters...>()); };
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block(count);
}

}  // namespace simulation

inline void __syncthreads() { simulation::yield(); }

#define LAUNCHER(kernel)                                                                 \
  extern "C" void launch_##kernel(unsigned blocks, unsigned threads, void** arguments) { \
    simulation::launch<kernel>(kernel, blocks, threads, arguments);                      \
  }

#endif  // TESTS_GPU_SIMULATED_KERNELS_H_
