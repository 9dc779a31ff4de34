#include "distributed/channel/composer.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>

#include <algorithm>

#include "distributed/transport/dense.h"

namespace tenon {
namespace {

using enum Primitive;

const char* Begin(const at::Tensor& dense) {
  return static_cast<const char*>(PlaceOf(dense).address);
}

std::pair<const char*, const char*> Extent(const at::Tensor& dense) {
  return {Begin(dense), Begin(dense) + dense.nbytes()};
}

bool Overlap(const at::Tensor& a, const at::Tensor& b) {
  return Begin(a) < Begin(b) + b.nbytes() && Begin(b) < Begin(a) + a.nbytes();
}

bool SameSizes(at::TensorList tensors) {
  return std::ranges::all_of(tensors, [&](auto& t) { return t.numel() == tensors[0].numel(); });
}

// Between machines, an even list must take the steps of the single tensor that a peer may pass.
bool KeepsList(const Transport& transport, at::TensorList list) {
  return transport.takes_lists() && !(transport.spans_machines() && SameSizes(list));
}

Step Reinterpreted(Step step, c10::ScalarType dtype) {
  step.out = Flat(step.out, dtype);
  step.in = Flat(step.in, dtype);
  return step;
}

void Combine(int32_t op, at::Tensor& total, const at::Tensor& part) {
  switch (op) {
    case TENON_PRODUCT:
      total.mul_(part);
      break;
    case TENON_MIN:
      at::minimum_out(total, total, part);
      break;
    case TENON_MAX:
      at::maximum_out(total, total, part);
      break;
    case TENON_BAND:
      total.bitwise_and_(part);
      break;
    case TENON_BOR:
      total.bitwise_or_(part);
      break;
    case TENON_BXOR:
      total.bitwise_xor_(part);
      break;
    default:
      total.add_(part);
  }
}

}  // namespace

at::Tensor Composer::Empty(int64_t count, c10::ScalarType dtype) const {
  return at::empty({count}, at::TensorOptions(dtype).device(transport_.device()));
}

std::vector<at::Tensor> Composer::Parts(const at::Tensor& flat) const {
  return flat.view({world_, flat.numel() / world_}).unbind();
}

c10::Device Composer::Home(const at::Tensor& tensor) const {
  const bool stays =
      transport_.spans_machines() || (transport_.takes_lists() && IsDense(tensor, tensor.device()));
  return stays ? tensor.device() : transport_.device();
}

bool Composer::OverlapsBadly(const Step& step) const {
  const at::Tensor &out = step.out, &in = step.in;
  if (step.primitive != kAllToAll && out.is_same(in)) return false;
  if (!Overlap(out, in)) return false;
  if (step.primitive == kAllGather) return Begin(in) != Begin(out) + rank_ * in.nbytes();
  if (step.primitive == kReduceScatter) return Begin(out) != Begin(in) + rank_ * out.nbytes();
  return step.primitive == kAllToAll || Begin(out) != Begin(in);
}

bool Composer::IsNative(const Step& step) const {
  return IsDense(step.out, Home(step.out)) && IsDense(step.in, Home(step.in)) &&
         transport_.Offers(step.primitive, step.in.scalar_type(), step.reduction.op) &&
         !OverlapsBadly(step);
}

void Composer::Run(const Step& step) {
  if (IsNative(step)) return transport_.Run(call_, step);
  const c10::Device device = Home(step.in);
  const bool broadcast = step.primitive == kBroadcast;
  const bool in_place = step.primitive != kAllToAll && step.out.is_same(step.in);
  const at::Tensor in =
      broadcast && step.root != rank_ ? DenseOutput(step.in, device) : Dense(step.in, device);
  const at::Tensor out = in_place ? in : DenseOutput(step.out, Home(step.out));
  Step dense = {step.primitive, step.reduction, step.root, Flat(out), Flat(in)};
  if (OverlapsBadly(dense)) dense.in = dense.in.clone();
  RunDense(dense);
  if (!broadcast || step.root != rank_) Assign(step.out, out);
}

void Composer::RunDense(const Step& step) {
  if (transport_.Offers(step.primitive, step.in.scalar_type(), step.reduction.op)) {
    transport_.Run(call_, step);
  } else if (step.primitive == kAllToAll) {
    AllToAll(Parts(step.out), Parts(step.in));
  } else {
    ComposeReduction(step);
  }
}

void Composer::ComposeReduction(const Step& step) {
  const c10::ScalarType dtype = step.in.scalar_type();
  const int32_t op = step.reduction.op;
  if (c10::isComplexType(dtype)) {
    RunDense(Reinterpreted(step, c10::toRealValueType(dtype)));
  } else if (dtype == c10::kBool) {
    Step bytes = Reinterpreted(step, c10::kByte);
    const bool all = op == TENON_PRODUCT || op == TENON_MIN || op == TENON_BAND;
    bytes.reduction.op = op == TENON_BXOR ? op : all ? TENON_MIN : TENON_MAX;
    RunDense(bytes);
  } else if (c10::isBarebonesUnsignedType(dtype) && op != TENON_AVG) {
    // Signed arithmetic wraps to the same bits, and orders them alike once the top one is flipped.
    const int bits = 8 * c10::elementSize(dtype);
    Step twin = Reinterpreted(step, bits == 16 ? c10::kShort : bits == 32 ? c10::kInt : c10::kLong);
    const bool orders = op == TENON_MIN || op == TENON_MAX;
    const auto top_bit = static_cast<int64_t>(~uint64_t{0} << (bits - 1));
    if (orders) twin.in = twin.in.bitwise_xor(top_bit);
    RunDense(twin);
    if (orders) twin.out.bitwise_xor_(top_bit);
  } else if (op == TENON_PREMUL_SUM) {
    const at::Tensor in =
        step.in.to(dtype == c10::kDouble ? dtype : c10::kFloat).mul(step.reduction.factor);
    const at::Tensor out =
        in.scalar_type() == dtype ? step.out : Empty(step.out.numel(), in.scalar_type());
    RunDense({step.primitive, {TENON_SUM}, 0, out, in});
    Assign(step.out, out);
  } else if (op == TENON_AVG && (dtype == c10::kFloat || dtype == c10::kDouble)) {
    RunDense({step.primitive, {TENON_SUM}, 0, step.out, step.in});
    step.out.div_(world_);
  } else if (step.primitive == kReduceScatter) {
    Fold(step);
  } else {
    const int64_t count = step.in.numel();
    const at::Tensor padded = Empty((count + world_ - 1) / world_ * world_, dtype);
    const at::Tensor mine = Parts(padded)[rank_];
    padded.narrow(0, 0, count).copy_(step.in);
    Fold({kReduceScatter, step.reduction, 0, mine, padded});
    RunDense({.primitive = kAllGather, .out = padded, .in = mine});
    step.out.copy_(padded.narrow(0, 0, count));
  }
}

// A reduce-scatter in which each rank collects its parts and reduces them itself, in rank order.
void Composer::Fold(const Step& step) {
  const c10::ScalarType dtype = step.in.scalar_type();
  const int32_t op = step.reduction.op;
  const at::Tensor collected = Empty(step.in.numel(), dtype);
  RunDense({.primitive = kAllToAll, .out = collected, .in = step.in});
  const bool floating = c10::isFloatingType(dtype);
  const c10::ScalarType wide = floating && dtype != c10::kDouble ? c10::kFloat
                               : !floating && op == TENON_AVG    ? c10::kLong
                                                                 : dtype;
  const std::vector<at::Tensor> parts = Parts(collected);
  at::Tensor total = parts[0].to(wide);
  for (int rank = 1; rank < world_; ++rank) Combine(op, total, parts[rank].to(wide));
  if (op == TENON_AVG) total = floating ? total.div_(world_) : total.div_(world_, "trunc");
  step.out.copy_(total);
}

void Composer::AllGather(at::TensorList outs, const at::Tensor& in) {
  if (KeepsList(transport_, outs)) return RunLists(outs, std::vector(world_, Dense(in, Home(in))));
  if (!SameSizes(outs)) {
    outs[rank_].copy_(in.reshape(outs[rank_].sizes()));
    for (int root = 0; root < world_; ++root) Run({kBroadcast, {}, root, outs[root], outs[root]});
    return;
  }
  const at::Tensor whole = at::empty({world_ * in.numel()}, in.options().device(Home(in)));
  Run({.primitive = kAllGather, .out = whole, .in = in});
  const std::vector<at::Tensor> parts = Parts(whole);
  for (int rank = 0; rank < world_; ++rank) outs[rank].copy_(parts[rank].view(outs[rank].sizes()));
}

void Composer::ReduceScatter(const at::Tensor& out, at::TensorList ins, Reduction reduction) {
  if (KeepsList(transport_, ins)) {
    std::vector<at::Tensor> outs(world_);
    outs[rank_] = out;
    return RunLists(outs, ins, reduction);
  }
  if (!SameSizes(ins)) {
    // `out` may share memory with an input that is yet to be read.
    const at::Tensor mine = Empty(out.numel(), out.scalar_type());
    for (int root = 0; root < world_; ++root) {
      Reduce(root == rank_ ? mine : at::Tensor(), ins[root], reduction);
    }
    out.copy_(mine.view(out.sizes()));
    return;
  }
  const at::Tensor whole = at::empty({world_ * out.numel()}, out.options().device(Home(out)));
  const std::vector<at::Tensor> parts = Parts(whole);
  for (int rank = 0; rank < world_; ++rank) parts[rank].view(ins[rank].sizes()).copy_(ins[rank]);
  Run({kReduceScatter, reduction, 0, out, whole});
}

void Composer::Reduce(const at::Tensor& out, const at::Tensor& in, Reduction reduction) {
  if (transport_.takes_lists() && !out.defined()) {
    return transport_.Run(call_, {kAllReduce, reduction, 0, out, Dense(in, Home(in))});
  }
  Run({kAllReduce, reduction, 0, out.defined() ? out : Empty(in.numel(), in.scalar_type()), in});
}

void Composer::RunLists(at::TensorList outs, at::TensorList ins, Reduction reduction) {
  std::vector<at::Tensor> landings(world_), sources(world_);
  std::vector<std::pair<const char*, const char*>> written(outs.size());
  for (size_t peer = 0; peer < outs.size(); ++peer) {
    if (!outs[peer].defined()) continue;
    landings[peer] = DenseOutput(outs[peer], Home(outs[peer]));
    written[peer] = Extent(landings[peer]);
  }
  for (size_t peer = 0; peer < ins.size(); ++peer) {
    if (ins[peer].defined()) sources[peer] = Dense(ins[peer], Home(ins[peer]));
  }
  // An output that is this rank's own input is written only after it has been read, if at all.
  const bool in_place = sources[rank_].defined() && landings[rank_].defined() &&
                        Extent(sources[rank_]) == written[rank_];
  if (in_place && reduction.op == 0) written[rank_] = {};
  for (int peer = 0; peer < world_; ++peer) {
    if (!sources[peer].defined() || (in_place && peer == rank_ && reduction.op != 0)) continue;
    const auto read = Extent(sources[peer]);
    const auto overwrites = [&](auto to) {
      return to.first < read.second && read.first < to.second;
    };
    if (std::ranges::none_of(written, overwrites)) continue;
    const at::Tensor shared = sources[peer];  // In an all-gather, by all ranks.
    std::ranges::replace_if(sources, [&](auto& t) { return t.is_same(shared); }, shared.clone());
  }
  transport_.RunLists(call_, landings, sources, reduction);
  for (size_t peer = 0; peer < outs.size(); ++peer) {
    if (outs[peer].defined()) Assign(outs[peer], landings[peer]);
  }
}

void Composer::AllToAll(at::TensorList outs, at::TensorList ins) {
  if (transport_.takes_lists()) return RunLists(outs, ins);
  if (transport_.checks_calls()) {
    // Only collectives are compared.
    const at::Tensor nothing = Empty(0, c10::kByte);
    transport_.Run(call_, {.primitive = kAllGather, .out = nothing, .in = nothing});
  }
  if (apart_) return Composer(*apart_(*this), group_, call_).AllToAll(outs, ins);
  std::vector<at::Tensor> landings(outs.size());
  std::vector<Message> messages;
  for (int peer = 0; peer < std::ssize(outs); ++peer) {
    if (!outs[peer].defined()) continue;
    landings[peer] = DenseOutput(outs[peer], transport_.device());
    if (peer != rank_) messages.push_back({false, peer, kOwnTag, landings[peer]});
  }
  at::Tensor own;
  for (int peer = 0; peer < std::ssize(ins); ++peer) {
    if (!ins[peer].defined()) continue;
    at::Tensor data = Dense(ins[peer], transport_.device());
    const auto overwrites = [&](const at::Tensor& t) { return t.defined() && Overlap(t, data); };
    if (std::ranges::any_of(landings, overwrites)) data = data.clone();
    if (peer == rank_) {
      own = data;
    } else {
      messages.push_back({true, peer, kOwnTag, data});
    }
  }
  if (own.defined()) Flat(landings[rank_]).copy_(Flat(own));
  if (!messages.empty()) {
    transport_.has_routes() ? transport_.ExchangeInOrder(call_, messages)
                            : transport_.Exchange(call_, messages);
  }
  for (size_t peer = 0; peer < outs.size(); ++peer) {
    if (outs[peer].defined()) Assign(outs[peer], landings[peer]);
  }
}

void Composer::CompareParts(at::TensorList outs, at::TensorList ins) {
  const at::Tensor mine = at::empty({2, world_}, c10::kLong);
  const at::Tensor all = at::empty({world_, 2, world_}, c10::kLong);
  auto own = mine.accessor<int64_t, 2>();
  for (int peer = 0; peer < world_; ++peer) {
    own[0][peer] = ins[peer].numel();
    own[1][peer] = outs[peer].numel();
  }
  Run({.primitive = kAllGather, .out = all, .in = mine});
  const auto table = all.accessor<int64_t, 3>();
  for (int from = 0; from < world_; ++from) {
    for (int to = 0; to < world_; ++to) {
      const int64_t sent = table[from][0][to], expected = table[to][1][from];
      TORCH_CHECK(sent == expected, "rank ", from, " sends ", sent, " values to rank ", to,
                  ", which expects ", expected, ". The splits of the ranks must agree.");
    }
  }
}

void Composer::SumSparse(const at::Tensor& tensor) {
  const at::Tensor mine = tensor.coalesce();
  const std::vector<std::string> counts = Share(std::to_string(mine._nnz()), 24);
  const auto gather = [&](const at::Tensor& part, int64_t dim) {
    std::vector<at::Tensor> parts;
    std::vector<int64_t> sizes = part.sizes().vec();
    for (const std::string& count : counts) {
      sizes[dim] = std::stoll(count);
      parts.push_back(part.new_empty(sizes));
    }
    AllGather(parts, part);
    return at::cat(parts, dim);
  };
  const at::Tensor indices = gather(mine._indices(), 1), values = gather(mine._values(), 0);
  tensor.copy_(
      at::_sparse_coo_tensor_unsafe(indices, values, tensor.sizes(), tensor.options()).coalesce());
}

std::vector<std::string> Composer::Share(std::string text, size_t length) {
  text.resize(length);
  const auto count = static_cast<int64_t>(length);
  const at::Tensor mine = at::from_blob(text.data(), {count}, c10::kByte).clone();
  const at::Tensor all = at::empty({world_ * count}, c10::kByte);
  Run({.primitive = kAllGather, .out = all, .in = mine});
  std::vector<std::string> texts;
  for (const char* each = Begin(all); std::ssize(texts) < world_; each += length) {
    texts.emplace_back(each, std::find(each, each + length, '\0'));
  }
  return texts;
}

}  // namespace tenon
