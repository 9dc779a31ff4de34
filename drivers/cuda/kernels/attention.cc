// Attention, on cuDNN's fused kernels. A call is cut into frames: see support/attention_frame.h.
#include "drivers/common/attention.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/attention_frame.h"
#include "drivers/cuda/kernels/support/dnn_plans.h"
#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {
namespace {

using drivers::Range;
using drivers::Sequence;
using enum DnnGraph::Role;

constexpr int64_t kTile = 128;  // cuDNN has had faults in the last tile of other lengths.
constexpr int64_t kNoLimit = int64_t{1} << 40;
// A tensor of scores that the caller did not bring has at most this many for each multiprocessor:
// 264 MiB in all on an H100.
constexpr int64_t kMostScores = 1 << 20;
// cuDNN's workspace grows with the frame, which is at most this many times the packed tokens.
constexpr int64_t kMostPadding = 4;
constexpr int64_t kMostBatch = 65535;  // It is a dimension of a grid.

const Dims kByPosition = {0, 2, 1, 3};

int64_t PowerOfTwo(int64_t least) { return std::bit_ceil(static_cast<uint64_t>(least)); }

// 128, 256, 384, 512, 768, 1024, 1536 and so on.
int64_t Bucket(int64_t length) {
  const int64_t above = PowerOfTwo(std::max(length, kTile)), between = above / 4 * 3;
  return between >= length && between % kTile == 0 ? between : above;
}

// With the strides that dense tensors by position have, in the dimensions of size 1.
Tensor Normalised(Tensor tensor) {
  auto [shape, strides] = std::tie(tensor.shape, tensor.strides);
  if (shape[1] == 1) strides[1] = shape[3];
  if (shape[2] == 1) strides[2] = strides[1] * shape[1];
  if (shape[0] == 1) strides[0] = std::max(strides[1] * shape[1], strides[2] * shape[2]);
  return tensor;
}

// Whether cuDNN can read a normalised tensor where it lies. A ragged one must be by position, so
// that no stride in the plan depends on a length. It may have gaps, as a third of a projection has.
bool IsReadable(const Tensor& tensor, bool ragged) {
  const Dims &shape = tensor.shape, &strides = tensor.strides;
  const auto steps = [&](int dim) { return strides[dim] >= shape[3] && strides[dim] % 8 == 0; };
  return tensor.IsAligned(16) && strides[3] == 1 && steps(0) && steps(1) && steps(2) &&
         (!ragged || (strides[2] >= strides[1] * shape[1] && strides[0] >= strides[2] * shape[2] &&
                      strides[0] % strides[2] == 0));
}

// Whether a tensor's first two dimensions can be taken as one.
bool CanFold(const Tensor& tensor) {
  return tensor.shape[0] == 1 || tensor.strides[0] == tensor.strides[1] * tensor.shape[1];
}

// [B,G*n,...] as [B*G,n,...].
Tensor Folded(Tensor tensor, int64_t groups) {
  tensor.shape[0] *= groups;
  tensor.shape[1] /= groups;
  tensor.strides[0] = tensor.strides[1] * tensor.shape[1];
  return tensor;
}

class FusedAttention {
 public:
  FusedAttention(Call& call, const TenonAttention& args)
      : call_(call),
        args_(args),
        backward_(args.grad_out != nullptr),
        tensors_{args.query,    args.key,        args.value,    args.out,
                 args.grad_out, args.grad_query, args.grad_key, args.grad_value},
        inputs_{.logsumexp = args.logsumexp,
                .mask = args.mask,
                .dropout = args.dropout && args.dropout->keep < 1 ? args.dropout : nullptr,
                .keys = args.key->shape[2],
                .fold = 1},
        sequences_(drivers::SequencesOf(args, args.query->shape[2], inputs_.keys)) {}

  bool Run() {
    if (!IsForDnn()) return false;
    FindBand();
    FoldCache();
    if (!(packed() ? CutPacked() : CutBatch())) return false;
    for (int role = 0; role < kOffsets && tensors_[role]; ++role) LayOut(role);
    for (Part& part : parts_) {
      part.graph = GraphOf(part.frame);
      part.plan = PlanOnDnn(call_, part.graph);
      if (!part.plan) return false;
    }

    inputs_.out = tensors_[kOut];
    std::array<int64_t, kOffsets> batch_strides{};
    for (int role = 0; role < kOffsets; ++role) batch_strides[role] = tensors_[role].strides[0];
    FrameWork work(call_, inputs_);
    for (auto& [frame, graph, plan] : parts_) {
      work.Prepare(frame, batch_strides, graph);
      RunOnDnn(call_, *plan, graph);
      work.Finish(frame, graph);
    }
    for (const Sequence& each : sequences_) {
      if (IsEmpty(each)) Clear(each);
    }
    return true;
  }

 private:
  struct Part {
    Frame frame;
    DnnGraph graph;
    std::shared_ptr<DnnPlan> plan;
  };

  static bool IsEmpty(const Sequence& of) { return of.queries.size() == 0 || of.keys.size() == 0; }
  bool packed() const { return args_.sequences != nullptr; }
  bool banded() const { return base_.low > -kNoLimit || base_.high < kNoLimit; }
  int major() const { return call_.device().properties.major; }
  int64_t share() const { return tensors_[kQuery].shape[1] / tensors_[kKey].shape[1]; }

  // cuDNN is not meant for the others, so they are declined without a warning.
  bool IsForDnn() const {
    const TenonDtype dtype = args_.query->dtype;
    const int64_t widest = major() == 9 ? 256 : 128;
    const auto fits = [&](const Tensor& each) {
      return each.dtype == dtype && each.count() > 0 && each.shape[2] <= INT32_MAX / 2 &&
             each.shape[3] % 8 == 0 && each.shape[3] <= widest;
    };
    // It sums the query's gradient with atomics, and takes no dropout mask from Blackwell on.
    return IsHalf(dtype) && args_.scale > 0 && !(backward_ && call_.deterministic()) &&
           !(inputs_.dropout != nullptr && major() >= 10) &&
           std::all_of(tensors_.begin(), tensors_.begin() + (backward_ ? kOffsets : kGradOut),
                       fits);
  }

  // Keeps only the limits that hide something, and decides who applies them.
  void FindBand() {
    const int64_t low = args_.window ? args_.window->low : -kNoLimit;
    const int64_t high = args_.window ? args_.window->high : kNoLimit;
    base_ = {.low = -kNoLimit, .high = kNoLimit, .packed = packed()};
    for (const Sequence& each : sequences_) {
      if (IsEmpty(each)) continue;
      if (each.low + each.queries.size() > 1) base_.low = low;
      if (each.high < each.keys.size() - 1) {
        base_.high = args_.causal != 0 ? std::min<int64_t>(high, 0) : high;
      }
      base_.lower_right |= args_.lower_right != 0 && each.queries.size() != each.keys.size();
    }
    if (!banded()) base_.lower_right = 0;
    bounded_ = base_.low <= 0 && base_.high >= 0 &&
               !(base_.lower_right != 0 && (inputs_.mask || inputs_.dropout != nullptr));
    biased_ = inputs_.mask || !bounded_;
    const int64_t queries = args_.query->shape[2], keys = inputs_.keys;
    ragged_ = packed() || queries != Bucket(queries) || keys != Bucket(keys) ||
              (banded() && queries > keys);
  }

  // A cache of keys usually lies head by head. For a step of decoding, each of its heads can be a
  // batch entry, which is by position without a copy.
  void FoldCache() {
    const int64_t groups = tensors_[kKey].shape[1];
    const auto first = tensors_.begin();
    if (backward_ || packed() || inputs_.dropout != nullptr || tensors_[kQuery].shape[2] != 1 ||
        groups == 1 || IsReadable(Normalised(tensors_[kKey]), ragged_) ||
        !CanFold(tensors_[kKey]) || !CanFold(tensors_[kValue]) || !CanFold(inputs_.logsumexp) ||
        !CanFold(tensors_[kOut])) {
      return;
    }
    if (!CanFold(*first)) *first = call_.DenseInput(*first, first->dtype);
    for (int role = 0; role < kGradOut; ++role) tensors_[role] = Folded(tensors_[role], groups);
    inputs_.logsumexp = Folded(inputs_.logsumexp, groups);
    inputs_.fold = groups;
  }

  bool MaskVariesAlong(int dim) const {
    return inputs_.mask && inputs_.mask.shape[dim] > 1 && inputs_.mask.strides[dim] != 0;
  }

  Dims BiasShape(const Frame& frame) const {
    const bool by_batch =
        packed() || MaskVariesAlong(0) || (inputs_.fold > 1 && MaskVariesAlong(1));
    return {by_batch ? frame.room : 1, MaskVariesAlong(1) ? frame.heads : 1,
            banded() || MaskVariesAlong(2) ? frame.rows : 1, frame.columns};
  }

  // Sets the sizes for sequences that are at most this long.
  void Size(Frame& frame, int64_t count, int64_t queries, int64_t keys) const {
    // Packed lengths and their number vary together, so they get fewer sizes.
    const auto bucket = [&](int64_t n) { return packed() ? PowerOfTwo(Bucket(n)) : Bucket(n); };
    // The kernel for one query takes no band or dropout, and has had faults on Blackwell.
    const bool decoding =
        queries == 1 && !backward_ && !banded() && inputs_.dropout == nullptr && major() < 10;
    frame.count = count;
    frame.room = packed() ? PowerOfTwo(count) : count;
    frame.heads = tensors_[kQuery].shape[1];
    frame.rows = decoding ? 1 : bucket(queries);
    frame.columns = bucket(keys);
  }

  // A copy of a mask that has a row for each query is about as large as the caller's own.
  bool IsAffordable(const Frame& frame) const {
    const double most = kMostScores * call_.device().properties.multiProcessorCount;
    const double scores = double(frame.room * frame.heads) * double(frame.rows * frame.columns);
    return (inputs_.dropout == nullptr || scores <= most) &&
           (!biased_ || !banded() || MaskVariesAlong(2) || CountOf(BiasShape(frame)) <= most);
  }

  // Adds the frame, in equal parts of its heads if it must.
  bool Add(Frame frame) {
    const int64_t heads = frame.heads;
    while (frame.heads > 0 && (heads % frame.heads != 0 || !IsAffordable(frame))) {
      frame.heads -= share();
    }
    if (frame.heads == 0) return false;
    for (; frame.first_head < heads; frame.first_head += frame.heads) parts_.push_back({frame});
    return true;
  }

  bool CutBatch() {
    const int64_t batch = tensors_[kQuery].shape[0], queries = tensors_[kQuery].shape[2];
    Frame frame = base_;
    frame.spans[0] = {0, static_cast<int>(queries), 0, static_cast<int>(inputs_.keys)};
    int64_t most = std::min(batch, kMostBatch);
    for (;; most = DivideUp(most, 2)) {
      Size(frame, most, queries, inputs_.keys);
      if (most == 1 || IsAffordable(frame)) break;
    }
    for (; frame.first_batch < batch; frame.first_batch += most) {
      frame.count = frame.room = std::min(most, batch - frame.first_batch);
      if (!Add(frame)) return false;
    }
    return true;
  }

  // cuDNN gives NaN for a sequence with no keys, so those are left out. A frame's results have no
  // gaps, but it may skip keys that it only reads, as between the sequences of a cache.
  bool CutPacked() {
    const int64_t tokens = std::max({tensors_[kQuery].shape[2], inputs_.keys, 8 * kTile});
    Frame frame = base_;
    int64_t queries = 0, keys = 0;
    const auto close = [&] {
      const bool added = frame.count == 0 || Add(frame);
      frame = base_;
      queries = keys = 0;
      return added;
    };
    for (const Sequence& each : sequences_) {
      if (IsEmpty(each)) {
        const bool gap = each.queries.size() > 0 || (backward_ && each.keys.size() > 0);
        if (gap && !close()) return false;
        continue;
      }
      Frame grown = base_;
      Size(grown, frame.count + 1, std::max(queries, each.queries.size()),
           std::max(keys, each.keys.size()));
      const int64_t padded = grown.room * std::max(grown.rows, backward_ ? grown.columns : 0);
      const bool full =
          grown.count > kMostSpans || padded > kMostPadding * tokens || !IsAffordable(grown);
      if (full && !close()) return false;
      queries = std::max(queries, each.queries.size());
      keys = std::max(keys, each.keys.size());
      frame.spans[frame.count] = {int(each.queries.begin), int(each.queries.size()),
                                  int(each.keys.begin), int(each.keys.size())};
      Size(frame, frame.count + 1, queries, keys);
    }
    return close();
  }

  // Replaces a tensor by a copy if cuDNN cannot have it as it lies. The result and its gradient
  // must have one layout.
  void LayOut(int role) {
    Tensor& tensor = tensors_[role];
    const bool by_head = !ragged_ && tensors_[role == kGradOut ? kOut : role].IsContiguous();
    const Dims order = by_head ? Dims() : kByPosition;
    if (role >= kGradQuery || (role == kOut && !backward_)) {
      tensor = call_.DenseOutput(tensor, tensor.dtype, order);
    } else if (role >= kOut || !IsReadable(Normalised(tensor), ragged_)) {
      tensor = call_.DenseInput(tensor, tensor.dtype, order);
    }
    tensor = Normalised(tensor);
  }

  DnnGraph GraphOf(const Frame& frame) const {
    DnnGraph graph{.kind = backward_ ? DnnGraph::kAttentionBackward : DnnGraph::kAttention,
                   .deterministic = call_.deterministic(),
                   .scale = static_cast<float>(args_.scale)};
    const auto describe = [&](int role, TenonDtype dtype, const Dims& shape) {
      graph[role] = {nullptr, dtype, shape, DenseStrides(shape)};
    };
    for (int role = 0; role < kOffsets && tensors_[role]; ++role) {
      const bool of_keys = DnnGraph::IsOfKeys(role);
      const int64_t per_head = of_keys ? share() : 1;
      Tensor& part = graph[role];
      part = tensors_[role]
                 .Narrowed(0, frame.first_batch, packed() ? 1 : frame.count)
                 .Narrowed(1, frame.first_head / per_head, frame.heads / per_head);
      if (!ragged_) continue;
      part = part.Narrowed(2, of_keys ? frame.spans[0].key : frame.spans[0].query, 1);
      part.shape[0] = frame.room;
      part.shape[2] = of_keys ? frame.columns : frame.rows;
      part.strides[0] = part.shape[2] * part.strides[2];
      describe(kOffsets + role, TENON_INT64, {frame.room + 1, 1, 1, 1});
      describe(of_keys ? kKeyLengths : kQueryLengths, TENON_INT32, {frame.room, 1, 1, 1});
    }
    const TenonDtype dtype = args_.query->dtype;
    describe(kStats, TENON_FLOAT32, {frame.room, frame.heads, frame.rows, 1});
    if (biased_) describe(kBias, inputs_.mask ? inputs_.mask.dtype : dtype, BiasShape(frame));
    if (inputs_.dropout != nullptr) {
      describe(kKept, dtype, {frame.room, frame.heads, frame.rows, frame.columns});
      graph.keep = static_cast<float>(inputs_.dropout->keep);
    }
    if (!bounded_) return graph;
    if (frame.low > -kNoLimit) graph.before = static_cast<int32_t>(-frame.low);
    if (frame.high < kNoLimit) graph.after = static_cast<int32_t>(frame.high);
    graph.lower_right = frame.lower_right != 0;
    return graph;
  }

  // The results of a sequence that has no scores.
  void Clear(const Sequence& sequence) {
    const auto clear = [&](const Tensor& result, Range rows) {
      if (rows.size() == 0) return;
      Descriptors of;
      const TenonScalar zero{.size = sizeof(TenonScalar), .dtype = TENON_FLOAT64};
      RunPortable(call_, &TenonKernels::fill,
                  {.out = of(result.Narrowed(2, rows.begin, rows.size())), .start = &zero});
    };
    if (backward_) {
      clear(tensors_[kGradQuery], sequence.queries);
      for (const int role : {kGradKey, kGradValue}) clear(tensors_[role], sequence.keys);
    } else {
      for (const Tensor& each : {tensors_[kOut], inputs_.logsumexp}) clear(each, sequence.queries);
    }
  }

  Call& call_;
  const TenonAttention& args_;
  const bool backward_;
  std::array<Tensor, kOffsets> tensors_;
  FrameInputs inputs_;
  const std::vector<Sequence> sequences_;
  Frame base_{};         // What all frames share.
  bool bounded_ = true;  // cuDNN is told the band, and skips the tiles outside it.
  bool biased_ = false;  // There is a bias, which holds the mask and the band.
  bool ragged_ = false;
  std::vector<Part> parts_;
};

}  // namespace

bool Attention(Call& call, const TenonAttention& args) {
  TenonAttention forward = drivers::Complete(&args);
  forward.grad_out = forward.grad_query = forward.grad_key = forward.grad_value = nullptr;
  return FusedAttention(call, forward).Run();
}

bool AttentionBackward(Call& call, const TenonAttention& args) {
  return FusedAttention(call, drivers::Complete(&args)).Run();
}

}  // namespace tenon::cuda
