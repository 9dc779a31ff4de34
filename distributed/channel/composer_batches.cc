// FSDP2's collectives, on its parameters and gradients where they lie.
#include <ATen/ops/_chunk_cat.h>
#include <tenon/ext/batch.h>

#include <algorithm>

#include "distributed/channel/composer.h"
#include "distributed/transport/dense.h"

namespace tenon {

void Composer::AllGatherBatch(at::TensorList outs, at::TensorList ins) {
  const bool together = transport_.batch_features().has_value();
  std::vector<Step> steps;
  std::vector<at::Tensor> targets;
  for (size_t i = 0; i < outs.size(); ++i) {
    if (!together) {
      Run({.primitive = Primitive::kAllGather, .out = outs[i], .in = ins[i]});
    } else if (ins[i].numel() != 0) {
      steps.push_back({.primitive = Primitive::kAllGather,
                       .out = DenseOutput(outs[i], transport_.device()),
                       .in = Dense(ins[i], transport_.device())});
      targets.push_back(outs[i]);
    }
  }
  if (!steps.empty()) transport_.RunBatch(call_, steps);
  for (size_t i = 0; i < steps.size(); ++i) Assign(targets[i], steps[i].out);
}

void Composer::ReduceScatterBatch(const at::Tensor& out, at::TensorList ins, Reduction reduction) {
  if (out.numel() == 0) return;
  const c10::ScalarType dtype = out.scalar_type();
  const auto offers = [&](int32_t op) {
    return transport_.Offers(Primitive::kReduceScatter, dtype, op);
  };
  // As ComposeReduction would. A 16-bit mean would be rounded twice.
  const bool divides = reduction.op == TENON_AVG && dtype == c10::kFloat && !offers(TENON_AVG);
  const std::optional<uint64_t> features = transport_.batch_features();
  if (!features || !offers(divides ? TENON_SUM : reduction.op)) {
    std::vector<at::Tensor> sources;
    for (const at::Tensor& in : ins) {
      if (in.numel() != 0) sources.push_back(in.to(dtype));
    }
    return Run({Primitive::kReduceScatter, reduction, 0, out, at::_chunk_cat(sources, 0, world_)});
  }

  const c10::ScalarType given = ins[0].scalar_type();
  const bool widens = (*features & TENON_BATCH_WIDENS) != 0 && dtype == c10::kFloat &&
                      (given == c10::kBFloat16 || given == c10::kHalf) &&
                      std::ranges::all_of(ins, [&](auto& in) { return in.scalar_type() == given; });
  const c10::ScalarType in_dtype = widens ? given : dtype;
  const at::Tensor landing = DenseOutput(out, transport_.device());
  std::vector<Step> steps;
  int64_t start = 0;
  for (const at::Tensor& in : ins) {
    const int64_t length = ChunkLength(in, world_);
    if (length == 0) continue;
    const int64_t needed = (*features & TENON_BATCH_PADS) != 0 ? in.numel() : world_ * length;
    at::Tensor source = in;
    if (needed != in.numel() || in.scalar_type() != in_dtype || !IsDense(in, transport_.device())) {
      source = Empty(needed, in_dtype);
      source.narrow(0, 0, in.numel()).view(in.sizes()).copy_(in);
      source.narrow(0, in.numel(), needed - in.numel()).zero_();
    }
    steps.push_back({Primitive::kReduceScatter, divides ? Reduction{TENON_SUM} : reduction, 0,
                     landing.narrow(0, start, length), source});
    start += length;
  }
  transport_.RunBatch(call_, steps);
  if (divides) landing.div_(world_);
  Assign(out, landing);
}

}  // namespace tenon
