// Asks the driver whether a kernel would take a call, while another operator can still be chosen.
#ifndef TENON_OPS_SUPPORT_H_
#define TENON_OPS_SUPPORT_H_

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>
#include <tenon/driver.h>

#include <cstddef>
#include <deque>
#include <vector>

namespace tenon {

// True if the driver answers such questions, and a call that it declines would be staged. Otherwise
// there is no point in asking.
bool DeclinesAreWorthAvoiding();

// One call, on tensors that need not exist. Descriptors live as long as the question.
class KernelQuestion {
 public:
  explicit KernelQuestion(c10::Device device);

  const TenonTensor* Tensor(c10::ScalarType dtype, c10::IntArrayRef shape,
                            c10::IntArrayRef strides);

  // False if the call is sure to be declined. Sets arguments.size.
  template <typename Arguments>
  using Kernel = TenonStatus (*)(TenonContext*, const TenonLaunch*, const Arguments*);
  template <typename Arguments>
  bool MayBeTaken(Kernel<Arguments> TenonKernels::* entry, Arguments arguments) const {
    arguments.size = sizeof(Arguments);
    const Kernel<Arguments>& takes = takes_.*entry;
    if (!CanBeSent(static_cast<const void*>(&takes), &arguments)) return false;
    return takes == nullptr || IsYes(takes(context_, &launch_, &arguments));
  }

 private:
  struct Described {
    TenonTensor tensor;
    std::vector<int64_t> shape, strides;
  };

  bool CanBeSent(const void* entry, const void* arguments) const;
  static bool IsYes(TenonStatus answer);

  TenonContext* context_;
  TenonKernels takes_{};
  TenonLaunch launch_;
  TenonBuffer nowhere_;
  bool describable_ = true;
  std::deque<Described> tensors_;
};

}  // namespace tenon

#endif  // TENON_OPS_SUPPORT_H_
