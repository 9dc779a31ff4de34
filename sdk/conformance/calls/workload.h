// One typical call of each kernel, as a transformer's training step makes it, at any size.
//
// A workload has no reference result. It serves what holds for every kernel, where a run is
// compared with an undisturbed one, and the timings.
#ifndef TENON_SDK_CONFORMANCE_CALLS_WORKLOAD_H_
#define TENON_SDK_CONFORMANCE_CALLS_WORKLOAD_H_

#include <cstring>
#include <memory>
#include <span>

#include "sdk/conformance/check.h"

namespace tenon::conformance {

struct Sizes {
  int64_t tokens, width, vocabulary, sequence, head;
};
inline constexpr Sizes kTiny = {16, 16, 16, 16, 16}, kMedium = {256, 32, 32, 64, 32};

inline constexpr char kCallsLabel[] = "the_call's_label";

class Call;

struct Workload {
  const char* name;
  int calls_per_step;
  void (*describe)(Call&);
};

// The first is the runtime's copy, and the others are the kernels.
std::span<const Workload> Workloads();
inline std::span<const Workload> KernelWorkloads() { return Workloads().subspan(1); }

// A workload at one size and dtype. Its tensors lie one after another in a block of device memory.
class Call {
 public:
  // Calls of another `variant` differ in their values and scalars.
  Call(Driver& driver, const Workload& workload, Sizes sizes, TenonDtype dtype, int variant = 0);
  Call(const Call&) = delete;

  // Writes the tensors' values to a block, and waits.
  void Fill(const TenonLaunch& launch, const TenonBuffer& block) const;
  // Calls the entry of `table`, by default the driver's kernel, and does not wait.
  TenonStatus Run(const TenonLaunch& launch, const TenonBuffer& block,
                  const TenonKernels* table = nullptr);
  // Overwrites all that the latest Run lent to the driver.
  void Wipe() { explicit_bzero(&lent_, sizeof(lent_)); }
  // Whether two blocks hold the same tensors, bit for bit or as nearly as sums in any order do.
  bool Same(const char* found, const char* expected, bool exactly) const;

  Driver& driver;
  const Workload& workload;
  const Sizes sizes;
  const TenonDtype dtype;
  const int variant;
  bool offered = false;      // Whether the driver has the kernel.
  bool indexes = false;      // Whether it takes indices.
  bool bad_indices = false;  // Has Fill put them out of range.
  bool older_core = false;   // Has Run send the structs of ABI 1.0, with other bytes after them.
  uint64_t bytes = 0;        // Of a block.
  double traffic = 0, flops = 0;  // The least bytes that it must move, and its arithmetic.

  // For a workload's `describe`, which runs for every call and allocates nothing:

  using Extents = std::initializer_list<int64_t>;
  // A dense tensor of the call's dtype, or of `own`, with values from `low` up to `high`.
  TenonTensor* In(Extents shape, double low = -1, double high = 1, TenonDtype own = 0);
  TenonTensor* Out(Extents shape, TenonDtype own = 0) { return In(shape, 900, 999, own); }
  TenonTensor* Indices(Extents shape, int64_t limit);
  // These change the tensor.
  TenonTensor* Transposed(TenonTensor* tensor);
  TenonTensor* Expanded(TenonTensor* tensor, int dim, int64_t size);
  // A copy that lasts until the next call.
  template <typename T>
  T* Lend(const T& value) {
    lent_.used = (lent_.used + 7) / 8 * 8 + sizeof(T);
    if (lent_.used > sizeof(lent_.bytes)) std::abort();
    return new (lent_.bytes + lent_.used - sizeof(T)) T(value);
  }
  const TenonScalar* Scalar(double value) {
    return Lend(TenonScalar{sizeof(TenonScalar), TENON_FLOAT64, 0, value});
  }
  const TenonOperand* Operand(const TenonTensor* tensor) {
    return Lend(TenonOperand{sizeof(TenonOperand), tensor});
  }
  // `size` is set here, unless it is given.
  template <typename Arguments>
  void Launch(TenonStatus (*TenonKernels::*entry)(TenonContext*, const TenonLaunch*,
                                                  const Arguments*),
              Arguments arguments, int minor = 0) {
    if (arguments.size == 0) arguments.size = sizeof(arguments);
    offered = table_->*entry != nullptr &&
              (driver.tables.abi_minor >= minor || !driver.has_own_kernels());
    if (offered && launch_ != nullptr)
      status_ = (table_->*entry)(driver.context, launch_, Lend(arguments));
  }
  void LaunchCopy(const TenonTensor* to, const TenonTensor* from);

 private:
  struct Region {
    uint64_t begin, count;
    TenonDtype dtype;
    double low, high;
  };

  std::vector<Region> regions_;
  const TenonKernels* table_;
  const TenonLaunch* launch_ = nullptr;  // Null while the constructor lays the tensors out.
  TenonBuffer block_{};
  uint64_t next_ = 0;
  TenonStatus status_ = TENON_DECLINED;
  struct {
    size_t used;
    alignas(8) char bytes[4096];
  } lent_{};
};

// A call that the driver takes, with its block before and after an undisturbed run.
struct Trial {
  // Null if the driver declines. Without `dtype` it tries float32, and then the 16-bit floats.
  static std::unique_ptr<Trial> Find(Driver& driver, const TenonLaunch& launch,
                                     const Workload& workload, Sizes sizes, int variant = 0,
                                     TenonDtype dtype = 0);

  // Queues a copy of `before` to `block`, and the call. False if the driver declines it this time.
  bool Repeat(const TenonLaunch& launch);
  // Waits, and compares `block` with `after`.
  bool Agrees(const TenonLaunch& launch, bool exactly = false);

  Call call;
  TenonBuffer before, block;
  Bytes after;
};

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_CALLS_WORKLOAD_H_
