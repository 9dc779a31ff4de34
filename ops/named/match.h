// A named kernel, and the operator that it names. Arguments are matched by name, so a kernel keeps
// working where the operator has gained one with a default: it then gets the calls that leave that.
#ifndef TENON_OPS_NAMED_MATCH_H_
#define TENON_OPS_NAMED_MATCH_H_

#include <optional>
#include <vector>

#include "ops/named/call.h"

namespace tenon {

class Match {
 public:
  // Throws if the kernel does not fit.
  Match(NamedKernelEntry kernel, c10::FunctionSchema schema);

  // Whether the arguments that the kernel lacks go without saying.
  bool Takes(Arguments arguments, c10::Device device) const;
  // `results` are as in NamedKernelEntry::Run, or else are the out= arguments, which `arguments`
  // then lacks. False if the kernel did not take the call.
  bool Run(Arguments arguments, Stack& results, c10::Device device, const char* label) const;

  const NamedKernelEntry& kernel() const { return kernel_; }
  const c10::FunctionSchema& schema() const { return schema_; }

 private:
  NamedKernelEntry kernel_;
  c10::FunctionSchema schema_;
  bool returns_new_;
  // For each argument of the kernel, its place among the operator's arguments and then its results.
  std::vector<std::optional<size_t>> sources_;
  std::vector<int> omitted_;
};

}  // namespace tenon

#endif  // TENON_OPS_NAMED_MATCH_H_
