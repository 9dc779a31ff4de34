// The loss of connectionist temporal classification, in one launch for each time step.
#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/kernels/indexing.h"
#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

// A batch's states: its targets' labels, with a blank before, between and after them.
class Lattice {
 public:
  // `scores` are the log probabilities, as [time, batch, classes].
  static std::optional<Lattice> Of(const Tensor& scores, const Tensor& targets,
                                   const Integers& times, const Integers& lengths, int64_t blank) {
    // The 16-bit dtypes are widened before they get here.
    if (!Is(scores, kFloats) || scores.element_size() < 4 || scores.dim() != 3 ||
        scores.numel() == 0 || blank < 0 || blank >= scores.size(2) || !IsIndex(targets) ||
        targets.dim() < 1 || targets.dim() > 2 || std::ssize(times) != scores.size(1) ||
        lengths.size() != times.size()) {
      return {};
    }
    const bool padded = targets.dim() == 2;
    const Tensor table = at::empty({scores.size(1), 3}, at::kLong);
    int64_t* row = table.mutable_data_ptr<int64_t>();
    int64_t start = 0;
    for (size_t b = 0; b < times.size(); ++b, row += 3) {
      if (times[b] < 0 || times[b] > scores.size(0) || lengths[b] < 0 ||
          lengths[b] > targets.size(-1)) {
        return {};
      }
      row[0] = times[b], row[1] = 2 * lengths[b] + 1, row[2] = start;
      start += padded ? targets.size(1) : lengths[b];
    }
    if (start != targets.numel()) return {};
    Lattice lattice;
    lattice.scores_ = scores;
    lattice.targets_ = targets.contiguous();
    lattice.table_ = table.to(scores.device(), /*non_blocking=*/true);
    lattice.blank_ = blank;
    lattice.shape_ = {scores.size(1), scores.size(0), 2 * std::ranges::max(lengths) + 1};
    return lattice;
  }

  // [batch, time, states]
  const Integers& shape() const { return shape_; }
  // As [batch, 1].
  View Times() const { return Column(0); }
  View States() const { return Column(1); }
  // As [batch, time, classes].
  View Scores() const { return ViewOf(scores_).Transposed(0, 1); }

  // As [batch, states].
  View Labels(Call& call) const {
    const View labels = call.Scratch({shape_[0], shape_[2]}, TENON_INT64);
    Compute(call, TENON_INT64, labels,
            "s % 2 == 0 || s >= states ? blank : "
            "greatest(checked(fault, get(targets, start + s / 2), classes, 0), 0)",
            {Ref("targets", ViewOf(targets_).As({}, {})), Coordinate("s", labels.shape, 1),
             Index("states", States()), Index("start", Column(2)), Long("blank", blank_),
             Long("classes", scores_.size(2)), BadIndex(call)});
    return labels;
  }

  // The log probability of all the paths that reach each state, from the start if `direction` is 1
  // and from the end if it is -1. `paths` is contiguous.
  void Walk(Call& call, const View& labels, const View& paths, int direction) const {
    for (int64_t step = 0; step < shape_[1]; ++step) {
      const int64_t t = direction > 0 ? step : shape_[1] - 1 - step;
      Map(call, Wide(scores_), labels.shape, Body("ctc.cl", "WALK"),
          {Ref("paths", paths.Selected(1, t)), Ref("labels", labels),
           Ref("scores", Starts(Scores().Selected(1, t), 1)), Coordinate("s", labels.shape, 1),
           Index("times", Times()), Index("states", States()), Long("t", t),
           Long("direction", direction), Long("width", shape_[2]),
           Long("stride", scores_.stride(2))},
          8);
    }
  }

 private:
  View Column(int column) const { return ViewOf(table_).Narrowed(1, column, 1); }

  Tensor scores_, targets_;
  Tensor table_;  // For each sequence: its time steps, its states, and where its target starts.
  int64_t blank_ = 0;
  Integers shape_;
};

std::optional<Two> Loss(const Tensor& scores, const Tensor& targets, const Integers& times,
                        const Integers& lengths, int64_t blank, bool /*zero_infinity*/) {
  const auto lattice = Lattice::Of(scores, targets, times, lengths, blank);
  if (!lattice) return {};
  const Tensor loss = scores.new_empty({scores.size(1)}),
               alpha = scores.new_empty(lattice->shape());
  return Made(Two(loss, alpha), [&](Call& call) {
    lattice->Walk(call, lattice->Labels(call), ViewOf(alpha), 1);
    const View out = Unsqueezed(ViewOf(loss), 1);
    Map(call, Wide(scores), out.shape, Body("ctc.cl", "LOSS"),
        {Ref("out", out), Ref("paths", Starts(ViewOf(alpha).Selected(1, 0), 1)),
         Index("times", lattice->Times()), Index("states", lattice->States()),
         Long("width", alpha.size(2))});
  });
}

// As in ATen, the gradient assumes that the scores come from a log softmax.
Maybe LossBackward(const Tensor& grad, const Tensor& scores, const Tensor& targets,
                   const Integers& times, const Integers& lengths, const Tensor& loss,
                   const Tensor& alpha, int64_t blank, bool zero_infinity) {
  const auto lattice = Lattice::Of(scores, targets, times, lengths, blank);
  if (!lattice || !Alike(grad, loss) || !IsAbsentOr(loss, {scores.size(1)}, scores.scalar_type()) ||
      !IsAbsentOr(alpha, lattice->shape(), scores.scalar_type())) {
    return {};
  }
  const Tensor out = scores.new_empty(scores.sizes());
  return Made(out, [&](Call& call) {
    const auto each = [](const View& column) { return Unsqueezed(column, 1); };
    const View labels = lattice->Labels(call), to = ViewOf(out).Transposed(0, 1);
    const View shares = call.Scratch(DimsOf(lattice->shape()), Wide(scores));
    const Operand losses = In("loss", each(each(ViewOf(loss))));
    const Operand ends = Index("times", each(lattice->Times()));
    lattice->Walk(call, labels, shares, -1);
    // Both directions have counted the state's own score.
    Compute(call, Wide(scores), shares,
            "t < times && s < states ? exp(alpha + beta + loss - get(scores, label * stride)) : 0",
            {In("alpha", alpha), In("beta", shares), losses, ends,
             Index("states", each(lattice->States())), Index("label", each(labels)),
             Ref("scores", Starts(lattice->Scores(), 2)), Long("stride", scores.stride(2)),
             Coordinate("t", shares.shape, 1), Coordinate("s", shares.shape, 2)});
    Zero(call, to);
    Scatter(call, {to, each(labels), shares, 2, false, Reducer::kSum});
    Compute(call, Wide(scores), to,
            "t >= times || (loss == INF && zero_infinity) ? 0 : "
            "loss == INF ? NOT_A_NUMBER : (exp(score) - share) * grad",
            {In("share", to), In("score", lattice->Scores()), In("grad", each(each(ViewOf(grad)))),
             losses, ends, Coordinate("t", to.shape, 1), Long("zero_infinity", zero_infinity)});
  });
}

const PortableTable kCtc("Losses", {
                                       {"_ctc_loss", Typed(Loss)},
                                       {"_ctc_loss_backward", Typed(LossBackward)},
                                   });

}  // namespace
}  // namespace tenon::portable
