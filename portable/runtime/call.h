// One call of a portable kernel, which may take several launches.
//
// They are all planned, and their programs compiled, before the first is queued. So a call that
// meets a dtype that the device lacks, a source that fails, or no memory, has touched nothing.
#ifndef TENON_PORTABLE_RUNTIME_CALL_H_
#define TENON_PORTABLE_RUNTIME_CALL_H_

#include <tenon/ext/compile.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "drivers/common/tensor.h"
#include "portable/runtime/faults.h"

namespace tenon::portable {

using drivers::Dims;
// Unlike the ABI's tensors, its strides may be negative.
using View = drivers::Tensor;

// Ends the planning, and leaves the call to the next route.
[[noreturn]] void Decline();
inline void DeclineUnless(bool taken) {
  if (!taken) Decline();
}

class Call {
 public:
  // Runs `plan`, and then queues what it added. Returns a status as a driver's kernel does.
  static TenonStatus Run(const TenonLaunch& launch, const std::function<void(Call&)>& plan);

  const TenonTarget& target() const { return target_; }
  // Whether a group is one item, which has a core to itself.
  bool serial() const { return target_.group_size == 1; }
  bool has_float64() const { return (target_.flags & TENON_TARGET_FLOAT64) != 0; }
  bool deterministic() const { return (launch_.flags & TENON_LAUNCH_DETERMINISTIC) != 0; }
  // How many groups it takes to keep the device busy.
  int64_t busy_groups() const;

  // Dense. `order` lists the dimensions from the outermost; by default, row-major.
  View Scratch(const Dims& shape, TenonDtype dtype, const Dims& order = {});
  // Lets launches that are added later have the memory of a view that Scratch gave.
  void Release(const View& scratch);

  Faults& faults() { return faults_; }
  void Add(const std::string& text, std::vector<TenonMemory*> memories, std::vector<int64_t> words,
           int64_t groups);

 private:
  struct Step {
    TenonProgram* program;
    std::vector<TenonMemory*> memories;
    std::vector<int64_t> words;
    int32_t groups;
  };
  struct Block {
    TenonBuffer buffer;
    int64_t bytes;
    bool free;
  };

  Call(const TenonLaunch& launch, const TenonTarget& target)
      : launch_(launch), target_(target), faults_(launch) {}

  const TenonLaunch& launch_;
  const TenonTarget& target_;
  std::vector<Step> steps_;
  std::vector<Block> scratch_;
  Faults faults_;
};

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_RUNTIME_CALL_H_
