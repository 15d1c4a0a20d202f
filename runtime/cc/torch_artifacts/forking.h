// Lets a process fork at any time, as pre-forking servers do.
//
// A child has only the thread that forked. A lock that another thread held during a call would stay
// locked forever, in our code or in a back end's. So a fork waits for the calls in progress.
#pragma once

namespace torch_artifacts {

// While one exists, no other thread can fork. A thread may hold several.
class DelayFork {
 public:
  DelayFork();
  DelayFork(const DelayFork&) = delete;
  DelayFork& operator=(const DelayFork&) = delete;
  ~DelayFork();
};

}  // namespace torch_artifacts
