#include "torch_artifacts/forking.h"

#include <pthread.h>

namespace torch_artifacts {
namespace {

// Calls take the read lock, and a fork takes the write lock. It prefers writers, or a steady stream
// of calls would starve a fork.
const pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t calls = kUnlocked;
thread_local int depth = 0;

// Waits for all calls, unless this thread is in one: a back end may itself start a program.
void before_fork() {
  if (!depth) pthread_rwlock_wrlock(&calls);
}

void in_parent() {
  if (!depth) pthread_rwlock_unlock(&calls);
}

// Resets the lock. Unlocking would fail, since its holder's thread id has changed.
void in_child() {
  if (!depth) calls = kUnlocked;
}

}  // namespace

DelayFork::DelayFork() {
  [[maybe_unused]] static const int watching = pthread_atfork(before_fork, in_parent, in_child);
  if (!depth++) pthread_rwlock_rdlock(&calls);
}

DelayFork::~DelayFork() {
  if (!--depth) pthread_rwlock_unlock(&calls);
}

}  // namespace torch_artifacts
