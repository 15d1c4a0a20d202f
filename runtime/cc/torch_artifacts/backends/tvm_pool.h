// The thread pool that runs the parallel loops of all TVM artifacts in a process.
//
// TVM's own pool has workers for each calling thread, and they spin for a long time. A library
// calls it through the pointer `__TVMBackendParallelLaunch`, which our loaders point here instead.
//
// Each library also holds a copy of tvm_pool.cc, since the Python runtime has no native code of its
// own. That file therefore uses only libc, and these two functions must stay as they are.
#pragma once

extern "C" {

// TVM's TVMParallelGroupEnv and FTVMParallelLambda. A task does its share of one parallel loop.
struct TorchArtifactsTaskGroup {
  void* barrier;  // Our kernels have no barriers.
  int task_count;
};
typedef int (*TorchArtifactsTask)(int index, TorchArtifactsTaskGroup* group, void* data);

// Sets how many threads the calling thread's loops use, and how many CPUs all callers share.
void torch_artifacts_use_threads(int threads, int cpus);

// Runs a loop on the calling thread, and on as many idle workers as it may use. Returns 0 or -1.
int torch_artifacts_parallel_launch(TorchArtifactsTask task, void* data, int unused_task_count);
}
