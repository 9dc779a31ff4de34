// Turns the arguments of a named kernel into the ABI's list. docs/named-kernels.md says how each
// type arrives.
#ifndef TENON_OPS_NAMED_ARGUMENTS_H_
#define TENON_OPS_NAMED_ARGUMENTS_H_

#include <ATen/core/Tensor.h>
#include <tenon/driver.h>

#include <cstddef>
#include <memory_resource>
#include <span>
#include <vector>

#include "ops/signature.h"

namespace tenon {

using Arguments = std::span<const c10::IValue>;

inline bool Writes(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// A kernel and its function of shapes get the same list, but for what the virtual functions add.
class ArgumentList {
 public:
  virtual ~ArgumentList() = default;

  // False if the ABI cannot describe one. They must outlive the list.
  bool AddAll(const c10::FunctionSchema& schema, Arguments arguments);

  const TenonArgument* const* data() const { return list_.data(); }
  int32_t count() const { return static_cast<int32_t>(list_.size()); }

 protected:
  virtual bool AddTensor(const at::Tensor& tensor, bool written) = 0;
  virtual bool AddGenerator(const c10::IValue& generator) = 0;
  // A SymInt, or a list of them.
  virtual bool AddSizes(const c10::IValue& value) { return AddNumbers(value); }

  // Returns true.
  bool Append(TenonArgument argument);
  template <typename T>
  T* Keep(const T& value, size_t count = 1) {
    T* kept = static_cast<T*>(arena_.allocate(count * sizeof(T), alignof(T)));
    std::uninitialized_fill_n(kept, count, value);
    return kept;
  }

 private:
  bool Add(const c10::Type& declared, const c10::IValue& value, bool written);
  bool AddNumbers(const c10::IValue& value);

  std::vector<const TenonArgument*> list_;
  alignas(std::max_align_t) std::byte buffer_[1024];
  std::pmr::monotonic_buffer_resource arena_{buffer_, sizeof(buffer_)};
};

}  // namespace tenon

#endif  // TENON_OPS_NAMED_ARGUMENTS_H_
