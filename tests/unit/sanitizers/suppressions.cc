// Suppresses sanitizer reports about the back ends' own libraries, which are not instrumented.

// TVM's reference counts order these accesses, but the sanitizer cannot see TVM's updates of them.
extern "C" const char* __tsan_default_suppressions() {
  return "race:tvm::ffi::Tensor::~Tensor\nrace:tvm::ffi::Array*::~Array";
}

// On each load, compiled code keeps a handle of about 150 bytes for each weight that it borrows.
extern "C" const char* __lsan_default_suppressions() { return "leak:aoti_torch_new_tensor_handle"; }
