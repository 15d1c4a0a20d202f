#include "tvm_pool.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <atomic>

// From libtvm_ffi.
extern "C" void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

namespace {

constexpr int kMaxWorkers = 511;
// A worker spins for this long before it sleeps. That spans the gaps between one call's kernels.
constexpr long kSpinNanoseconds = 500'000;

struct Loop {
  TorchArtifactsTask task;
  void* data;
  TorchArtifactsTaskGroup group;
};

// A caller reserves an idle worker, and offers it a task. The worker then runs the task, unless the
// caller has taken it back. The caller makes the worker idle again.
enum Status { kIdle, kReserved, kOffered, kRunning, kDone, kFailed };

struct alignas(64) Worker {
  std::atomic<Status> status;
  std::atomic<bool> is_asleep;
  Loop* loop;
  int task_index;
  sem_t wake_up;
};

Worker workers[kMaxWorkers];
std::atomic<int> worker_count;
pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
thread_local int thread_limit = 1, cpu_count = 1;

// Waits briefly. Yielding now and then lets another thread work if it shares this CPU.
void pause(int round) {
  if (round % 64 == 63) sched_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

long nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000L + now.tv_nsec;
}

bool change(Worker& worker, Status from, Status to) {
  return worker.status == from && worker.status.compare_exchange_strong(from, to);
}

// Returns when a task has been offered, though the caller may then take it back.
void wait_for_offer(Worker& worker) {
  const long deadline = nanoseconds() + kSpinNanoseconds;
  for (int round = 1; round % 64 != 0 || nanoseconds() < deadline; ++round) {
    if (worker.status == kOffered) return;
    pause(round);
  }
  worker.is_asleep = true;
  // If a caller clears the flag first, it also posts, and that must be consumed.
  if (worker.status == kOffered && worker.is_asleep.exchange(false)) return;
  while (sem_wait(&worker.wake_up) != 0) continue;
}

void* work(void* argument) {
  Worker& worker = *static_cast<Worker*>(argument);
  for (;;) {
    wait_for_offer(worker);
    if (!change(worker, kOffered, kRunning)) continue;
    Loop& loop = *worker.loop;
    worker.status = loop.task(worker.task_index, &loop.group, loop.data) ? kFailed : kDone;
  }
}

// Returns the CPUs for a worker, since the thread that starts it may be pinned. Those are the main
// thread's, or any if OpenMP has pinned that too.
cpu_set_t cpus_for_workers() {
  cpu_set_t cpus;
  if (sched_getaffinity(getpid(), sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) < cpu_count) {
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &cpus);
  }
  return cpus;
}

// Starts workers until there are that many. If the system refuses, callers do more of the work.
void start_workers(int wanted) {
  pthread_mutex_lock(&starting);
  sigset_t all, before;  // Signals are for the program's own threads.
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (worker_count < wanted) {
    Worker& worker = workers[worker_count];
    worker.status = kIdle;
    worker.is_asleep = false;
    sem_init(&worker.wake_up, 0, 0);
    pthread_t thread;
    if (pthread_create(&thread, nullptr, work, &worker) != 0) break;
    const cpu_set_t cpus = cpus_for_workers();
    pthread_setaffinity_np(thread, sizeof cpus, &cpus);
    pthread_setname_np(thread, "tvm_pool");
    pthread_detach(thread);
    ++worker_count;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_mutex_unlock(&starting);
}

// Reserves up to `wanted` idle workers, and returns how many it has put in `reserved`.
int reserve_workers(Worker** reserved, int wanted) {
  int count = 0;
  for (int index = 0; count < wanted && index < kMaxWorkers; ++index) {
    if (index >= worker_count && (index < wanted || index < cpu_count - 1)) {
      start_workers(index + 1);
    }
    if (index >= worker_count) break;
    if (change(workers[index], kIdle, kReserved)) reserved[count++] = &workers[index];
  }
  return count;
}

// A forked child has none of the workers, and starts its own. This is registered at start-up, since
// doing so in a call could deadlock with a fork that waits for that call.
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, [] { worker_count = 0; });

}  // namespace

void torch_artifacts_use_threads(int threads, int cpus) {
  thread_limit = threads;
  cpu_count = cpus;
}

int torch_artifacts_parallel_launch(TorchArtifactsTask task, void* data, int) {
  Worker* helpers[kMaxWorkers];
  const int count = reserve_workers(helpers, thread_limit - 1);
  Loop loop{task, data, {nullptr, count + 1}};
  for (int index = 0; index < count; ++index) {
    Worker& worker = *helpers[index];
    worker.loop = &loop;
    worker.task_index = index + 1;
    worker.status = kOffered;
    if (worker.is_asleep && worker.is_asleep.exchange(false)) sem_post(&worker.wake_up);
  }
  bool has_failed = task(0, &loop.group, data) != 0;
  // A worker that has not started by now may have no CPU, so its task is done here.
  for (int index = 0; index < count; ++index) {
    if (!change(*helpers[index], kOffered, kReserved)) continue;
    has_failed |= task(index + 1, &loop.group, data) != 0;
  }
  for (int index = 0; index < count; ++index) {
    Worker& worker = *helpers[index];
    for (int round = 0; worker.status == kRunning; ++round) pause(round);
    has_failed |= worker.status.exchange(kIdle) == kFailed;
  }
  // A task fails only if it cannot allocate, and a worker's error stays on its own thread.
  if (has_failed) TVMFFIErrorSetRaisedFromCStr("MemoryError", "a kernel ran out of memory");
  return has_failed ? -1 : 0;
}
