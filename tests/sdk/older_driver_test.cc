// A driver of an older minor is never sent what it would ignore. The core is linked with an
// invented list of additions, which makes the sim driver an older one.
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "device/driver/abi_growth.h"
#include "device/registration.h"
#include "ops/kernel_call.h"
#include "ops/registration.h"
#include "ops/support.h"

namespace tenon {
namespace {

constexpr int kNext = TENON_ABI_MINOR + 1;

template <int32_t op>
bool IsOp(const void* arguments) {
  return static_cast<const TenonElementwise*>(arguments)->op == op;
}

bool HasAlpha(const void* arguments) {
  const TenonScalar* alpha = static_cast<const TenonElementwise*>(arguments)->alpha;
  return alpha != nullptr && alpha->real != 1;
}

constexpr size_t kElementwise = offsetof(TenonKernels, elementwise);
constexpr Addition kInvented[] = {
    {TENON_ABI_MINOR, "TENON_MUL", 0, kElementwise, IsOp<TENON_MUL>},
    {kNext, "TENON_NEG", 0, kElementwise, IsOp<TENON_NEG>},
    {kNext, "TenonElementwise.alpha", 0, kElementwise, HasAlpha},
    {kNext, "TENON_INT16", TENON_INT16},
};

class OlderDriver : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    setenv("TENON_SIM_ABI_MINOR", "1", 1);
    RegisterDevice("drivers/sim/libtenon_sim.so", "");
    RegisterOperators();
  }

  // Whether `operation` reached the driver's kernel. Either way it must give the CPU's result.
  template <typename Operation>
  static bool Sends(const Operation& operation, at::ScalarType dtype = at::kFloat) {
    const at::Tensor x = at::arange(1, 6, dtype);
    const int64_t before = KernelLaunches().at("elementwise");
    EXPECT_TRUE(operation(x.to(c10::Device(kTenon, 0))).cpu().equal(operation(x)));
    return KernelLaunches().at("elementwise") > before;
  }
};

TEST_F(OlderDriver, GetsWhatItsMinorHad) {
  EXPECT_TRUE(Sends([](const at::Tensor& x) { return x.mul(x); }));
  EXPECT_TRUE(Sends([](const at::Tensor& x) { return x.add(x); }, at::kInt));
}

TEST_F(OlderDriver, IsNotSentANewerField) {
  EXPECT_FALSE(Sends([](const at::Tensor& x) { return x.add(x, 3); }));
}

TEST_F(OlderDriver, IsNotSentANewerEnumValue) {
  EXPECT_FALSE(Sends([](const at::Tensor& x) { return x.neg(); }));
}

TEST_F(OlderDriver, IsNotAskedAboutWhatIsNewer) {
  KernelQuestion question(c10::Device(kTenon, 0));
  EXPECT_TRUE(question.MayBeTaken(&TenonKernels::elementwise, {.op = TENON_MUL}));
  EXPECT_FALSE(question.MayBeTaken(&TenonKernels::elementwise, {.op = TENON_NEG}));
  question.Tensor(at::kShort, {1}, {1});
  EXPECT_FALSE(question.MayBeTaken(&TenonKernels::elementwise, {.op = TENON_MUL}));
}

TEST_F(OlderDriver, IsNotSentANewerDtype) {
  EXPECT_FALSE(Sends([](const at::Tensor& x) { return x.add(x); }, at::kShort));
}

}  // namespace

std::span<const Addition> Additions() { return kInvented; }

}  // namespace tenon
