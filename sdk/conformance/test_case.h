// One random call of a kernel. Its number is its seed, and a failure reports it as "trial N".
//
// A case's tensors get random strides and offsets within one allocation, whose other bytes read as
// NaN. The upload, the kernel and the download are queued with no wait between them, and the
// descriptors are wiped once the call returns. Every byte that no Expect claims must be unchanged.
#ifndef TENON_SDK_CONFORMANCE_TEST_CASE_H_
#define TENON_SDK_CONFORMANCE_TEST_CASE_H_

#include <deque>
#include <optional>
#include <random>

#include "sdk/conformance/check.h"
#include "sdk/conformance/numbers.h"

namespace tenon::conformance {

using Shape = std::vector<int64_t>;
using Reals = std::vector<Real>;
// Gives element i, in row-major order.
using Values = std::function<Number(int64_t)>;

int64_t Count(const Shape& shape);
Shape Coordinates(int64_t index, const Shape& shape);
int64_t IndexOf(const Shape& coordinates, const Shape& shape);
Values From(Reals values);

struct Tensor : TenonTensor {
  // Element i before the call.
  Number at(int64_t i) const { return values[i]; }
  Real real(int64_t i) const { return values[i].real(); }

  const char* name;
  Shape sizes, strides;
  std::vector<Number> values;
  std::vector<int64_t> places;  // Of each element, in bytes into the case's allocation.
  int64_t begin;
  TenonBuffer abi_buffer;
  Shape abi_sizes, abi_strides;
};

class TestCase {
 public:
  using Body = std::function<void(TestCase&)>;
  TestCase(Session& session, const TenonLaunch& launch, int number, const Body& body);

  int64_t Between(int64_t low, int64_t high) { return low + random_() % (high - low + 1); }
  bool OneIn(int64_t n) { return random_() % n == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  TenonDtype AnyDtype() { return Between(TENON_BOOL, TENON_COMPLEX128); }
  TenonDtype AnyFloat() { return Between(TENON_FLOAT16, TENON_FLOAT64); }
  // Mostly small; now and then long, or of the highest rank.
  Shape AnyShape(int least_rank);
  Real Uniform(Real low, Real high);
  Values Uniforms(Real low, Real high);
  Values Integers(int64_t low, int64_t high);
  // Integers of the dtype's whole range. Floats are within 3 of 0, and often whole, so that some
  // tie.
  Values AnyValues(TenonDtype dtype);
  // `values`, with one in `n` replaced by one of `specials`.
  Values WithSpecials(Values values, int64_t n, Reals specials);

  // An input. Its elements may share memory, and then their values.
  const Tensor* In(const char* name, const Shape& shape, TenonDtype dtype, const Values& values);
  // A tensor whose elements lie apart, so the kernel may write to it. With no values it holds junk.
  const Tensor* Out(const char* name, const Shape& shape, TenonDtype dtype,
                    const Values& values = {});
  const TenonScalar* Scalar(Number value, TenonDtype like);
  const TenonOperand* Operand(const Tensor* tensor, const TenonScalar* constant = nullptr);
  // Fills a tensor's elements with random bits.
  void RandomizeBits(const Tensor* tensor);
  // Sets flags of the launch, which must be in the driver's minor.
  void Permit(uint64_t flags) { launch_.flags |= flags; }
  // Adds to what a failure says of the call.
  template <typename... Parts>
  void Note(const Parts&... parts) {
    notes_ += Join(", ", parts...);
  }

  // False if the driver declines. Any outcome but that and `expected` is a failure.
  template <typename Arguments>
  bool Run(TenonStatus (*TenonKernels::*kernel)(TenonContext*, const TenonLaunch*,
                                                const Arguments*),
           Arguments arguments, TenonStatus expected = TENON_OK) {
    Need(session.kernels->*kernel != nullptr);
    arguments.size = sizeof(arguments);
    const auto takes = PrepareQuestion().*kernel;
    TenonLaunch launch = launch_;
    launch.stream = nullptr;
    if (takes != nullptr) answer_ = takes(session.context, &launch, &arguments);
    Upload();
    launch = launch_;
    const TenonStatus status = (session.kernels->*kernel)(session.context, &launch, &arguments);
    arguments = {};
    launch = {};
    return Download(status, expected);
  }

  // Does nothing for a tensor that was left out.
  void Expect(const Tensor* tensor, const Values& exact, Tolerance tolerance = {});
  void ExpectSameBits(const Tensor* tensor, const Tensor* source);
  Number Found(const Tensor* tensor, int64_t i) const;
  // Allows the kernel to have written anything to the tensor.
  void Ignore(const Tensor* tensor);
  void ExpectNothingElseChanged() const;

  Session& session;
  const int number;
  bool declined = false;
  // Dense, aligned tensors, as tuned libraries ask for.
  bool plain;

 private:
  const Tensor* Add(const char* name, const Shape& shape, TenonDtype dtype, const Values& values,
                    bool may_share);
  // The support extension's table, for tensors that lie nowhere yet.
  TenonKernels PrepareQuestion();
  void Upload();
  bool Download(TenonStatus status, TenonStatus expected);
  [[noreturn]] void Fail(const std::string& complaint, const char* rule = nullptr,
                         const char* suspect = nullptr) const;
  // The rule for all kernels that a wrong value points to, or null.
  const char* Suspect(TenonDtype dtype, Number found, Number exact) const;

  const Body& body_;
  // Set in the repeat of a failed case with dense tensors. Ends the check with that case's failure.
  std::function<void()> fail_as_first_;
  bool bad_index_ = false;
  TenonLaunch launch_;
  std::mt19937_64 random_;
  std::deque<Tensor> tensors_;
  std::deque<TenonScalar> scalars_;
  std::deque<TenonOperand> operands_;
  std::string notes_;
  std::optional<TenonStatus> answer_;  // Of the support extension.
  Bytes before_, after_;
  TenonBuffer memory_{};
};

// Ends the check as absent on a driver of an earlier minor.
inline void NeedMinor(const TestCase& test, int minor) {
  Need(test.session.tables.abi_minor >= minor, Join("needs ABI 1.", minor));
}

// A check that runs `count` cases, shared between two threads with a stream each.
Check KernelCheck(const std::string& name, int count, const std::function<void(TestCase&)>& body);

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_TEST_CASE_H_
