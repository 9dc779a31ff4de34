// A kernel that torch.compile, or a user, has written in the portable dialect.
#ifndef TENON_COMPILE_PORTABLE_KERNEL_H_
#define TENON_COMPILE_PORTABLE_KERNEL_H_

#include <ATen/core/TensorBase.h>
#include <tenon/ext/compile.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ops/stats.h"

namespace tenon {

// Null if the device cannot run such kernels.
const TenonTarget* PortableTarget(c10::DeviceIndex device);

class PortableKernel {
 public:
  // Whether it is an index out of range, and its message. The kernel reports it by its position.
  using Fault = std::pair<bool, std::string>;
  // A CPU tensor stands for the bits of its first element.
  using Word = std::variant<int64_t, double, at::TensorBase>;

  PortableKernel(const std::string& name, std::string text, std::vector<Fault> faults);

  // False, after a warning with the compiler's log, if the driver rejects the text.
  bool Compile(c10::DeviceIndex device) const;
  // The same for a device that has a target, but it gives that log in place of a warning.
  std::optional<std::string> Errors(c10::DeviceIndex device) const;
  // The kernel gets a pointer for each of `written`, for each of `read`, and then for the record of
  // its faults if it has any. Its words are their offsets, that record's stamp, and then `words`.
  void Launch(c10::DeviceIndex device, int64_t groups, std::span<const at::TensorBase> written,
              std::span<const at::TensorBase> read, std::span<const Word> words) const;

 private:
  OpCounter& counter_;
  std::string text_;
  std::vector<Fault> faults_;
};

}  // namespace tenon

#endif  // TENON_COMPILE_PORTABLE_KERNEL_H_
