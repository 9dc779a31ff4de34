// One call of a driver kernel, and the descriptors that it needs.
#ifndef TENON_OPS_KERNEL_CALL_H_
#define TENON_OPS_KERNEL_CALL_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/Scalar.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <map>
#include <memory_resource>
#include <string>

#include "device/stream/stream.h"
#include "ops/portable_route.h"

namespace tenon {

// Descriptors live as long as the KernelCall, and their tensors must too. A tensor that the ABI
// cannot describe (its dtype, rank or device, a conj or neg bit) makes Run decline.
class KernelCall {
 public:
  // On the current stream of `device`.
  explicit KernelCall(c10::Device device);

  // Null for an undefined tensor. Describe what is written first: see Materialize. Overlap with the
  // inputs is the adapter's to rule out.
  const TenonTensor* Out(const at::TensorBase& tensor);
  const TenonTensor* In(const at::TensorBase& tensor);
  // The same bytes under another shape, which costs less than making a view.
  const TenonTensor* Reshaped(const TenonTensor* tensor, c10::IntArrayRef shape,
                              c10::IntArrayRef strides);
  const TenonScalar* Constant(const c10::Scalar& value);
  // Converted first if `dtype` holds whole numbers, so that a kernel for those reads one field.
  const TenonScalar* Constant(const c10::Scalar& value, c10::ScalarType dtype);

  // Any other part of the arguments, such as a TenonOperand or a list.
  template <typename T>
  T* Keep(const T& value, size_t count = 1) {
    T* kept = static_cast<T*>(arena_.allocate(count * sizeof(T), alignof(T)));
    std::uninitialized_fill_n(kept, count, value);
    return kept;
  }

  // Tries the driver's kernel, and then the portable one. False if neither takes the call. Sets
  // arguments.size.
  template <typename Arguments>
  using Kernel = TenonStatus (*)(TenonContext*, const TenonLaunch*, const Arguments*);
  template <typename Arguments>
  bool Run(Kernel<Arguments> TenonKernels::* entry, Arguments arguments) {
    const Driver& driver = UseDriver();
    const Kernel<Arguments>& kernel = driver.kernels.*entry;
    arguments.size = sizeof(Arguments);
    const auto call = [&](const TenonLaunch& launch) {
      return kernel(driver.context, &launch, &arguments);
    };
    if (kernel == nullptr || !Launch(call)) return RunPortable(entry, arguments);
    CountLaunch(static_cast<const void*>(&kernel));
    return true;
  }
  // For a call that needs more than the ABI promises of a driver's kernel.
  template <typename Arguments>
  bool RunPortable(Kernel<Arguments> TenonKernels::* entry, Arguments arguments) {
    const TenonKernels* portable = PortableKernels();
    arguments.size = sizeof(Arguments);
    return portable != nullptr && Launch([&](const TenonLaunch& launch) {
             return (portable->*entry)(nullptr, &launch, &arguments);
           });
  }

  bool describable() const { return describable_; }
  // Surrounds a call that queues kernels, and returns a kernel's status. False if it declines.
  bool Launch(c10::function_ref<TenonStatus(const TenonLaunch&)> call);

 private:
  static void CountLaunch(const void* entry);

  Stream stream_;
  bool describable_ = true;
  alignas(std::max_align_t) std::byte buffer_[1024];
  std::pmr::monotonic_buffer_resource arena_{buffer_, sizeof(buffer_)};
};

// With the flags that torch's settings ask of a kernel.
Launch KernelLaunch(Stream stream, const char* label);

// While it lasts, this thread's launches carry `label`, so that a late failure names the operator.
class LaunchLabel {
 public:
  explicit LaunchLabel(const char* label);
  LaunchLabel(const LaunchLabel&) = delete;
  LaunchLabel& operator=(const LaunchLabel&) = delete;
  ~LaunchLabel();

 private:
  const char* outer_;
};

// How often each kernel of the driver's table has run.
std::map<std::string, int64_t> KernelLaunches();

}  // namespace tenon

#endif  // TENON_OPS_KERNEL_CALL_H_
