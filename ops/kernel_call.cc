#include "ops/kernel_call.h"

#include <ATen/Context.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>
#include <utility>

#include "device/core_services.h"
#include "device/driver/dtypes.h"
#include "device/driver/errors.h"
#include "device/memory/segments.h"
#include "device/stream/trace.h"
#include "ops/tensors.h"

namespace tenon {
namespace {

// In the order of TenonKernels.
constexpr std::array kKernelNames{"cast",           "fill",
                                  "elementwise",    "reduce",
                                  "scan",           "matmul",
                                  "convolution",    "convolution_backward",
                                  "softmax",        "softmax_backward",
                                  "norm",           "norm_backward",
                                  "attention",      "attention_backward",
                                  "gather",         "scatter",
                                  "loss",           "loss_backward",
                                  "optimizer_step", "unscale",
                                  "random",         "scaled_matmul"};
static_assert(offsetof(TenonKernels, cast) + kKernelNames.size() * sizeof(void*) ==
              sizeof(TenonKernels));

std::array<std::atomic<int64_t>, kKernelNames.size()> launches{};
thread_local const char* launch_label = "a kernel";

size_t PositionOf(const void* entry) {
  const auto* first = reinterpret_cast<const char*>(&FindDriver()->kernels.cast);
  return (static_cast<const char*>(entry) - first) / sizeof(void*);
}

}  // namespace

KernelCall::KernelCall(c10::Device device) : stream_(Stream::Current(device.index())) {}

const TenonTensor* KernelCall::Out(const at::TensorBase& tensor) {
  if (tensor.defined() && tensor.has_storage()) {
    Materialize(tensor);
    NoteWrite(tensor);
  }
  return In(tensor);
}

const TenonTensor* KernelCall::In(const at::TensorBase& tensor) {
  if (!tensor.defined()) return nullptr;
  const std::optional<TenonDtype> dtype = ToDriverDtype(tensor.scalar_type());
  if (!dtype.has_value() || tensor.device() != stream_.device() || tensor.is_nested() ||
      tensor.layout() != at::kStrided || tensor.is_conj() || tensor.is_neg() ||
      tensor._is_zerotensor()) {
    describable_ = false;
    return Keep(TenonTensor{});
  }
  const TenonBuffer data = Locate(tensor.device(), PlaceOf(tensor).address, SpanOf(tensor).bytes());
  const TenonTensor bytes{.size = sizeof(TenonTensor), .data = Keep(data), .dtype = *dtype};
  return Reshaped(&bytes, tensor.sizes(), tensor.strides());
}

const TenonTensor* KernelCall::Reshaped(const TenonTensor* tensor, c10::IntArrayRef shape,
                                        c10::IntArrayRef strides) {
  if (tensor == nullptr) return nullptr;
  describable_ &= shape.size() <= TENON_MAX_RANK;
  auto* numbers = Keep<int64_t>(0, 2 * shape.size() + 1);
  std::ranges::copy(strides, std::ranges::copy(shape, numbers).out);
  TenonTensor* reshaped = Keep(*tensor);
  reshaped->rank = int32_t(shape.size());
  reshaped->shape = numbers;
  reshaped->strides = numbers + shape.size();
  return reshaped;
}

const TenonScalar* KernelCall::Constant(const c10::Scalar& value) {
  TenonScalar* scalar = Keep(TenonScalar{.size = sizeof(TenonScalar)});
  if (value.isIntegral(/*includeBool=*/true)) {
    scalar->dtype = TENON_INT64;
    if (value.type() == c10::kUInt64) {
      describable_ = false;
    } else {
      scalar->integer = value.toLong();
    }
  } else {
    scalar->dtype = value.isComplex() ? TENON_COMPLEX128 : TENON_FLOAT64;
  }
  const c10::complex<double> number = value.toComplexDouble();
  scalar->real = number.real();
  scalar->imaginary = number.imag();
  return scalar;
}

const TenonScalar* KernelCall::Constant(const c10::Scalar& value, c10::ScalarType dtype) {
  if (!c10::isIntegralType(dtype, /*includeBool=*/true)) return Constant(value);
  if (dtype == c10::kBool) return Constant(value.toBool());
  if (value.type() == c10::kUInt64) return Constant(value);
  const int64_t whole = value.toLong();
  const int unused_bits = 64 - 8 * static_cast<int>(c10::elementSize(dtype));
  return Constant(dtype == c10::kByte ? whole & 0xff : whole << unused_bits >> unused_bits);
}

bool KernelCall::Launch(c10::function_ref<TenonStatus(const TenonLaunch&)> call) {
  if (!describable_) return false;
  const ScratchScope scratch(stream_);
  TracedWork traced(stream_, launch_label, WorkKind::kDriver);
  const TenonStatus status = call(*KernelLaunch(stream_, launch_label).get());
  if (status != TENON_OK) traced.Drop();
  if (status == TENON_DECLINED) return false;
  Check(status, launch_label);
  return true;
}

void KernelCall::CountLaunch(const void* entry) {
  launches[PositionOf(entry)].fetch_add(1, std::memory_order_relaxed);
}

Launch KernelLaunch(Stream stream, const char* label) {
  const at::Context& settings = at::globalContext();
  const auto permits_tf32 = [&](at::Float32Op op) {
    return settings.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  uint64_t flags = settings.deterministicAlgorithms() ? TENON_LAUNCH_DETERMINISTIC : 0;
  if (LoadedDriver()->abi_minor >= 1) {
    // ATen sets this guard where TF32 would spoil a result, as in linear algebra's gradients.
    if (permits_tf32(at::Float32Op::MATMUL) && !at::NoTF32Guard::should_disable_tf32()) {
      flags |= TENON_LAUNCH_TF32_MATMUL;
    }
    if (permits_tf32(at::Float32Op::CONV)) flags |= TENON_LAUNCH_TF32_CONVOLUTION;
    // Many scripts set this. A driver of minor 0 might answer by leaving convolutions to the CPU.
    if (settings.deterministicCuDNN() && std::string_view(label).starts_with("aten::convolution")) {
      flags |= TENON_LAUNCH_DETERMINISTIC;
    }
  }
  return {stream, label, flags};
}

LaunchLabel::LaunchLabel(const char* label) : outer_(std::exchange(launch_label, label)) {}

LaunchLabel::~LaunchLabel() { launch_label = outer_; }

std::map<std::string, int64_t> KernelLaunches() {
  std::map<std::string, int64_t> counts;
  for (size_t i = 0; i < kKernelNames.size(); ++i) counts[kKernelNames[i]] = launches[i];
  return counts;
}

}  // namespace tenon
