// Attention, on cuDNN's fused kernels.
#include "drivers/common/attention.h"

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/cudnn.h"
#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {
namespace {

bool RunFused(Call& call, const TenonAttention& args, bool backward) {
  const Tensor query = args.query, value = args.value, logsumexp = args.logsumexp;
  const int64_t queries = query.shape[2], keys = value.shape[2];
  const auto fits = [](int64_t depth) { return depth % 8 == 0 && depth <= 256; };
  if (!IsHalf(query.dtype) || args.mask != nullptr || !(args.scale > 0) || queries == 1 ||
      keys == 1 || (args.causal != 0 && queries != keys) || !fits(query.shape[3]) ||
      !fits(value.shape[3])) {
    return false;
  }
  // Everything is brought to [B,L,H,E] order, which is how a model's projections leave it. Inputs
  // may have gaps, as the thirds of one projection do.
  const Dims by_position = {0, 2, 1, 3};
  const auto dense = [&](const Tensor& in) { return call.DenseInput(in, in.dtype, by_position); };
  const auto spaced = [&](const Tensor& in) {
    const Dims &shape = in.shape, &strides = in.strides;
    const bool ordered = strides[3] == 1 && strides[1] >= shape[3] &&
                         strides[2] >= strides[1] * shape[1] && strides[0] >= strides[2] * shape[2];
    return ordered && in.IsAligned(16) && (strides[0] | strides[1] | strides[2]) % 8 == 0
               ? in
               : dense(in);
  };
  std::vector<std::pair<Tensor, Tensor>> copies;
  const auto result = [&](const Tensor& out, const Dims& order) {
    const Dims strides = DenseStrides(out.shape, order);
    if (out.HasStrides(strides) && out.IsAligned(16)) return out.As(out.shape, strides);
    return copies.emplace_back(out, call.Scratch(out.dtype, out.shape, order)).second;
  };
  Tensor stats = logsumexp;
  stats.shape.push_back(1);
  stats.strides.push_back(1);
  AttentionPass pass{
      .query = spaced(query),
      .key = spaced(args.key),
      .value = spaced(value),
      .out = backward ? dense(args.out) : result(args.out, by_position),
      .logsumexp = backward ? call.DenseInput(stats, stats.dtype) : result(stats, {}),
      .scale = static_cast<float>(args.scale),
      .causal = args.causal != 0};
  if (backward) {
    pass.grad_out = dense(args.grad_out);
    pass.grad_query = result(args.grad_query, by_position);
    pass.grad_key = result(args.grad_key, by_position);
    pass.grad_value = result(args.grad_value, by_position);
  }
  if (!AttendOnDnn(call, pass)) return false;
  for (const auto& [to, from] : copies) Copy(call, to, from);
  return true;
}

bool Attend(Call& call, const TenonAttention& args, bool backward) {
  if (drivers::UsesAdditions(drivers::Complete(&args))) return false;
  for (const Tensor tensor : {args.query, args.key, args.value}) {
    if (!IsFloating(tensor.dtype) || tensor.dtype != args.out->dtype || tensor.count() == 0) {
      return false;
    }
  }
  return RunFused(call, args, backward);
}

}  // namespace

bool Attention(Call& call, const TenonAttention& args) { return Attend(call, args, false); }

bool AttentionBackward(Call& call, const TenonAttention& args) {
  return args.grad_query != nullptr && args.grad_key != nullptr && args.grad_value != nullptr &&
         Attend(call, args, true);
}

}  // namespace tenon::cuda
