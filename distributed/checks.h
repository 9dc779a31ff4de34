// Checks of a collective's arguments, and the words by which ranks compare their calls.
#ifndef TENON_DISTRIBUTED_CHECKS_H_
#define TENON_DISTRIBUTED_CHECKS_H_

#include <ATen/MemoryOverlap.h>

#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "distributed/transport/transport.h"
#include "ops/tensors.h"

namespace tenon {

// Returns their one device. Undefined tensors are passed over.
inline c10::Device CheckTensors(const char* name, at::TensorList outputs, at::TensorList inputs) {
  std::optional<c10::Device> device;
  for (const at::TensorList list : {outputs, inputs}) {
    for (const at::Tensor& tensor : list) {
      if (!tensor.defined()) continue;
      TORCH_CHECK_VALUE(tensor.is_cpu() || OnTenon(tensor), name, " takes ", kTenon,
                        " and CPU tensors, but got one on ", tensor.device(), ".");
      TORCH_CHECK_VALUE(device.value_or(tensor.device()) == tensor.device(), name,
                        " needs its tensors on one device, but got ", *device, " and ",
                        tensor.device(), ".");
      device = tensor.device();
      if (tensor.is_sparse() && std::string_view(name) == "all_reduce") continue;
      TORCH_CHECK_VALUE(tensor.layout() == c10::kStrided && !tensor.is_quantized(), name,
                        " takes only plain strided tensors.");
      SpanOf(tensor);
    }
  }
  TORCH_CHECK_VALUE(device, name, " needs at least one tensor.");
  for (const at::Tensor& output : outputs) {
    if (!output.defined() || output.is_sparse()) continue;
    TORCH_CHECK_VALUE(at::has_internal_overlap(output) != at::MemOverlap::Yes, name,
                      " cannot write to a tensor whose elements share memory. Clone it first.");
    Materialize(output);
  }
  return *device;
}

template <typename T>
const T& Only(const char* name, const std::vector<T>& list) {
  TORCH_CHECK_VALUE(list.size() == 1, name, " takes one tensor or list a rank, but got ",
                    list.size(), ".");
  return list[0];
}

inline void CheckRank(const char* name, int64_t rank, int world) {
  TORCH_CHECK_VALUE(0 <= rank && rank < world, name, " names rank ", rank, ", but the group has ",
                    world, " ranks.");
}

inline void CheckSameDtype(const char* name, const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK_TYPE(a.dtype() == b.dtype(), name, " needs tensors of one dtype, but got ",
                   a.scalar_type(), " and ", b.scalar_type(), ".");
}

// `whole` has room for exactly `parts` of `part`.
inline void CheckHolds(const char* name, const at::Tensor& whole, int parts,
                       const at::Tensor& part) {
  CheckSameDtype(name, whole, part);
  TORCH_CHECK_VALUE(whole.numel() == parts * part.numel(), name, " needs a tensor of ",
                    parts * part.numel(), " values to go with the one of shape ", part.sizes(),
                    ", but got one of shape ", whole.sizes(), ".");
}

// `list` has a tensor for each rank, and this rank's goes with `own`.
inline void CheckList(const char* name, at::TensorList list, const Membership& group,
                      const at::Tensor& own) {
  TORCH_CHECK_VALUE(std::ssize(list) == group.world, name,
                    " needs a list with a tensor for each of ", group.world, " ranks, but got ",
                    list.size(), ".");
  for (const at::Tensor& tensor : list) CheckSameDtype(name, tensor, own);
  CheckHolds(name, list[group.rank], 1, own);
}

inline std::string DtypeName(c10::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

inline std::string DtypeName(const at::Tensor& tensor) { return DtypeName(tensor.scalar_type()); }

// "of 1024 float32 values". Several are summed up, with a digest of their sizes and dtypes.
inline std::string DescribeValues(at::TensorList tensors,
                                  std::optional<c10::ScalarType> converted_to = std::nullopt) {
  if (tensors.empty()) return "";
  const auto dtype = [&](const at::Tensor& t) { return converted_to.value_or(t.scalar_type()); };
  int64_t count = 0;
  size_t digest = 0;
  for (const at::Tensor& tensor : tensors) {
    count += tensor.numel();
    digest = (digest * 1000003 + tensor.numel()) * 67 + static_cast<size_t>(dtype(tensor));
  }
  std::string values = "of " + std::to_string(count) + " " + DtypeName(dtype(tensors[0])) +
                       (tensors[0].is_sparse() ? " sparse values" : " values");
  if (tensors.size() == 1) return values;
  return c10::str(values, " in ", tensors.size(), " tensors (sizes ", std::hex, digest % 0xfffffffb,
                  ")");
}

// Checks that it suits the tensors, and adds its name to `detail`.
inline Reduction ToReduction(const char* name, const c10d::ReduceOp& op, at::TensorList tensors,
                             std::string& detail) {
  // In the order of RedOpType.
  static constexpr std::pair<int32_t, const char*> kOps[] = {
      {TENON_SUM, "SUM"}, {TENON_AVG, "AVG"},   {TENON_PRODUCT, "PRODUCT"},
      {TENON_MIN, "MIN"}, {TENON_MAX, "MAX"},   {TENON_BAND, "BAND"},
      {TENON_BOR, "BOR"}, {TENON_BXOR, "BXOR"}, {TENON_PREMUL_SUM, "PREMUL_SUM"}};
  TORCH_CHECK_VALUE(op.op_ < std::size(kOps), name, " got an unknown reduction.");
  const auto [code, label] = kOps[op.op_];
  for (const at::Tensor& tensor : tensors) {
    const c10::ScalarType dtype = tensor.scalar_type();
    const bool linear = code == TENON_SUM || code == TENON_AVG || code == TENON_PREMUL_SUM;
    const bool no_mean = dtype == c10::kBool || dtype == c10::kUInt64;
    const bool suits = tensor.is_sparse()          ? code == TENON_SUM
                       : c10::isComplexType(dtype) ? linear
                       : c10::isFloatingType(dtype)
                           ? code < TENON_BAND
                           : c10::isIntegralType(dtype, /*includeBool=*/true) &&
                                 code != TENON_PREMUL_SUM && !(code == TENON_AVG && no_mean);
    TORCH_CHECK_TYPE(suits, name, " cannot reduce ", tensor.is_sparse() ? "sparse " : "",
                     DtypeName(tensor), " values with ", label, ".");
  }
  detail.append(" with ").append(label);
  if (code != TENON_PREMUL_SUM) return {code};
  const auto* given = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(given, name, " got PREMUL_SUM with no factor.");
  return {code, given->tensor_factor.defined() ? given->tensor_factor.item<double>()
                                               : given->double_factor};
}

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHECKS_H_
