// tests/sdk/test_abi.py demands a row here for each difference from the frozen header of 1.0. The
// list has a file of its own so that a test can link the core with an invented one.
#include "device/driver/abi_growth.h"

namespace tenon {
namespace {

constexpr size_t kForward = offsetof(TenonKernels, attention);
constexpr size_t kBackward = offsetof(TenonKernels, attention_backward);

template <auto field>
bool Sets(const void* arguments) {
  return static_cast<bool>(static_cast<const TenonAttention*>(arguments)->*field);
}

}  // namespace

std::span<const Addition> Additions() {
  static constexpr Addition kAdditions[] = {
      {1, "TenonDriver.extensions"},
      {1, "TenonDriver.flags"},
      {1, "TENON_DRIVER_STARTS_LATE"},
      {1, "TenonCore.portable_kernels"},
      {1, "TenonKernels.scaled_matmul"},
      {1, "TENON_FLOAT8_E4M3", TENON_FLOAT8_E4M3},
      {1, "TENON_FLOAT8_E5M2", TENON_FLOAT8_E5M2},
      {1, "TENON_LAUNCH_TF32_MATMUL"},
      {1, "TENON_LAUNCH_TF32_CONVOLUTION"},
      {1, "TenonAttention.lower_right", 0, kForward, Sets<&TenonAttention::lower_right>},
      {1, "TenonAttention.lower_right", 0, kBackward, Sets<&TenonAttention::lower_right>},
      {1, "TenonAttention.window", 0, kForward, Sets<&TenonAttention::window>},
      {1, "TenonAttention.window", 0, kBackward, Sets<&TenonAttention::window>},
      {1, "TenonAttention.sequences", 0, kForward, Sets<&TenonAttention::sequences>},
      {1, "TenonAttention.sequences", 0, kBackward, Sets<&TenonAttention::sequences>},
      {1, "TenonAttention.dropout", 0, kForward, Sets<&TenonAttention::dropout>},
      {1, "TenonAttention.dropout", 0, kBackward, Sets<&TenonAttention::dropout>},
  };
  return kAdditions;
}

}  // namespace tenon
