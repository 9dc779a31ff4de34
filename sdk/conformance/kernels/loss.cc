// Level 2: gather, scatter and loss, with good indices and with bad ones.
#include <algorithm>

#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

enum class Direction { kForward, kBackward };
enum class Indices { kGood, kBad };

// `good`, but for one of `count` elements, which is just or far outside [low, size).
Values Spoiled(Trial& trial, const Values& good, int64_t count, int64_t low, int64_t size) {
  const int64_t where = trial.Between(0, count - 1),
                bad = trial.Pick({size, low - 1, size + (1 << 30)});
  trial.Note("bad index ", bad);
  return [=](int64_t i) { return i == where ? Number(bad) : good(i); };
}

TenonStatus StatusFor(Indices indices) {
  return indices == Indices::kBad ? TENON_BAD_INDEX : TENON_OK;
}

void Index(Direction direction, Indices indices, Trial& trial) {
  const bool scatters = direction == Direction::kBackward, bad = indices == Indices::kBad;
  const TenonDtype dtype = trial.AnyDtype();
  const int32_t wrap = trial.OneIn(2), accumulate = scatters && trial.OneIn(2);
  Shape shape = trial.AnyShape(1), table_shape = shape;
  const int dim = trial.Between(0, std::ssize(shape) - 1);
  for (int i = 0; i < 2; ++i)
    table_shape[trial.Between(0, std::ssize(shape) - 1)] += trial.Between(0, 1);
  const int64_t size = table_shape[dim] = trial.Between(1, shape[dim] + 2), low = wrap ? -size : 0;
  if (scatters && !bad && trial.OneIn(12)) shape[dim] = 0;
  trial.Note("dim ", dim, ", wrap ", wrap, ", accumulate ", accumulate);

  const TenonDtype index_dtype = trial.Pick({TENON_INT32, TENON_INT64});
  const Values good = trial.Integers(low, size - 1);
  const Tensor* index =
      bad ? trial.Out("index", shape, index_dtype, Spoiled(trial, good, Count(shape), low, size))
          : trial.In("index", shape, index_dtype, good);
  // Small integers sum exactly in any order.
  const Values data = accumulate ? trial.Integers(-1, 1) : trial.AnyValues(dtype);
  const Tensor* table = scatters ? trial.Out("table", table_shape, dtype, data)
                                 : trial.In("table", table_shape, dtype, data);
  const Tensor* values =
      scatters ? trial.In("values", shape, dtype, data) : trial.Out("values", shape, dtype);
  if (!trial.Run(scatters ? &TenonKernels::scatter : &TenonKernels::gather,
                 {0, table, index, values, dim, wrap, accumulate}, StatusFor(indices))) {
    return;
  }
  if (bad) return trial.Ignore(scatters ? table : values);
  const auto partner = [&](int64_t i) {
    Shape at = Coordinates(i, shape);
    at[dim] = (static_cast<int64_t>(index->real(i)) + size) % size;
    return IndexOf(at, table_shape);
  };
  if (!scatters) return trial.Expect(values, [&](int64_t i) { return table->at(partner(i)); });
  std::vector<Number> exact = table->values;
  std::vector<bool> settled(exact.size());
  for (int64_t i = 0; i < Count(shape); ++i) {
    const int64_t at = partner(i);
    if (accumulate) {
      exact[at] += values->at(i);
    } else if (!settled[at]) {  // Any one of the duplicates may win.
      exact[at] = values->at(i);
      settled[at] = exact[at] == trial.Found(table, at);
    }
  }
  // Atomic additions round a long 16-bit sum at each step.
  const bool long_sum = accumulate && IsHalf(dtype) && shape[dim] > 250;
  trial.Expect(table, [&](int64_t i) { return exact[i]; }, long_sum ? Slack{dtype, 8} : Slack{});
}

void Loss(Direction direction, Indices indices, Trial& trial) {
  const bool backward = direction == Direction::kBackward, bad = indices == Indices::kBad;
  const TenonDtype dtype = trial.AnyFloat(), row_dtype = trial.Pick({dtype, Widened(dtype)});
  const int64_t rows = trial.Pick({1, 5, 300}), classes = trial.Pick({1, 3, 70});
  const int64_t ignored = trial.Pick<int64_t>({-100, classes - 1});
  trial.Note("ignore_index ", ignored);
  const Values good =
      trial.Sprinkled(trial.Integers(0, classes - 1), 4, {static_cast<Real>(ignored)});
  const Tensor* target =
      bad ? trial.Out("target", {rows}, TENON_INT64, Spoiled(trial, good, rows, 0, classes))
          : trial.In("target", {rows}, TENON_INT64, good);
  const Tensor* weight =
      trial.OneIn(2) ? nullptr : trial.In("weight", {classes}, dtype, trial.Uniforms(0, 2));
  const auto chosen = [&](int64_t row) { return static_cast<int64_t>(target->real(row)); };
  const auto weight_of = [&](int64_t row) -> Real {
    if (chosen(row) == ignored) return 0;
    return weight ? weight->real(chosen(row)) : 1;
  };
  TenonLoss call = {.target = target, .weight = weight, .ignore_index = ignored};
  const Slack slack = {Widened(dtype), 4};
  if (backward) {
    const Tensor* grad_out = trial.In("grad_out", {rows}, row_dtype, trial.Uniforms(-1, 1));
    const Tensor* grad_in = trial.Out("grad_in", {rows, classes}, dtype);
    call.grad_out = grad_out;
    call.grad_in = grad_in;
    if (!trial.Run(&TenonKernels::loss_backward, call, StatusFor(indices))) return;
    if (bad) return trial.Ignore(grad_in);
    const auto exact = [&](int64_t i) {
      const int64_t row = i / classes;
      return i % classes == chosen(row) ? -weight_of(row) * grad_out->real(row) : 0;
    };
    return trial.Expect(grad_in, exact, slack);
  }
  const Tensor* in = trial.In("in", {rows, classes}, dtype, trial.Uniforms(-5, 0));
  const Tensor *out = trial.Out("out", {rows}, row_dtype),
               *row_weight = trial.Out("row_weight", {rows}, row_dtype);
  call.in = in;
  call.out = out;
  call.row_weight = row_weight;
  if (!trial.Run(&TenonKernels::loss, call, StatusFor(indices))) return;
  if (bad) {
    trial.Ignore(out);
    return trial.Ignore(row_weight);
  }
  trial.Expect(row_weight, weight_of);
  const auto exact = [&](int64_t row) {
    return chosen(row) == ignored ? 0 : -weight_of(row) * in->real(row * classes + chosen(row));
  };
  trial.Expect(out, exact, slack);
}

}  // namespace

Checks IndexChecks() {
  Checks checks;
  const auto add = [&](const std::string& name, auto body, Direction direction) {
    checks.push_back(
        Trials("kernel." + name, 120, std::bind_front(body, direction, Indices::kGood)));
    checks.push_back(Trials("kernel." + name + ".reports_bad_index", 12,
                            std::bind_front(body, direction, Indices::kBad)));
  };
  add("gather", Index, Direction::kForward);
  add("scatter", Index, Direction::kBackward);
  add("loss", Loss, Direction::kForward);
  add("loss_backward", Loss, Direction::kBackward);
  return checks;
}

}  // namespace tenon::conformance
