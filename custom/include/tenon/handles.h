// The driver's handles of tensors and streams, for code that calls a chip's own libraries.
//
// Nothing needs linking but torch. These calls find Tenon through torch's dispatcher, so they work
// alike in an extension of Python and in a LibTorch program. Their failures are c10::Errors.
#ifndef TENON_HANDLES_H_
#define TENON_HANDLES_H_

#include <ATen/core/TensorBase.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <tenon/driver.h>

#include <cstddef>
#include <cstdint>

namespace tenon {
namespace detail {

// Extensions outlive the Tenon that they were built with, so these two structs only grow.
struct Work {
  TenonContext* context;
  const TenonLaunch* launch;
  uintptr_t native_stream;
};

struct Handles {
  size_t size;
  void (*describe)(const at::TensorBase& tensor, bool write, TenonBuffer* buffer);
  Work* (*begin)(const char* name, c10::Device device);
  void (*end)(Work* work) noexcept;
};

inline const Handles& FindHandles() {
  static const Handles* const handles = [] {
    const auto op = c10::Dispatcher::singleton().findSchema({"torch_tenon::_handles", ""});
    TORCH_CHECK(op.has_value(), "Tenon has not been loaded. Import torch_tenon, or call ",
                "tenon::Initialize, before you ask for a handle.");
    // Unlike a call, this passes by whatever mode the thread is in.
    torch::jit::Stack stack;
    op->redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return reinterpret_cast<const Handles*>(stack.at(0).toInt());
  }();
  return *handles;
}

}  // namespace detail

enum class Access : uint8_t { kRead, kWrite };

// Where the tensor's first element is, as the driver's own kernels would be told. With no elements
// it has no memory and no address. kWrite counts as an in-place change of the tensor.
inline TenonBuffer BufferOf(const at::TensorBase& tensor, Access access = Access::kRead) {
  TenonBuffer buffer{};
  buffer.size = sizeof(buffer);
  detail::FindHandles().describe(tensor, access == Access::kWrite, &buffer);
  return buffer;
}

// Surrounds calls that queue work on the current stream of `device`. Once it has ended, which it
// must on the same thread, Tenon's waits and events cover that work. The profiler shows `name`.
class ExternalWork {
 public:
  ExternalWork(const char* name, c10::Device device)
      : handles_(detail::FindHandles()), work_(handles_.begin(name, device)) {}
  ExternalWork(const ExternalWork&) = delete;
  ExternalWork& operator=(const ExternalWork&) = delete;
  ~ExternalWork() { handles_.end(work_); }

  TenonContext* context() const { return work_->context; }
  // Has the driver's stream, and its number for the device.
  const TenonLaunch* launch() const { return work_->launch; }
  // What the driver's stream_create gave as `native`, such as a cl_command_queue. It may be 0.
  uintptr_t native_stream() const { return work_->native_stream; }

 private:
  const detail::Handles& handles_;
  detail::Work* const work_;
};

}  // namespace tenon

#endif  // TENON_HANDLES_H_
