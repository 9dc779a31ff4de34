// Level 2: reduce, scan, softmax and norm.
#include <algorithm>
#include <cmath>

#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

// Row-major indices into `shape`, in one list for each element of `kept`, which has size 1 where
// the lists run.
std::vector<Shape> Groups(const Shape& shape, const Shape& kept) {
  std::vector<Shape> groups(Count(kept));
  for (int64_t i = 0; i < Count(shape); ++i) {
    Shape at = Coordinates(i, shape);
    for (size_t dim = 0; dim < at.size(); ++dim) at[dim] %= kept[dim];
    groups[IndexOf(at, kept)].push_back(i);
  }
  return groups;
}

std::vector<Shape> Lines(const Shape& shape, int dim) {
  Shape kept = shape;
  kept[dim] = 1;
  return Groups(shape, kept);
}

// Allows for adding the terms one by one.
Slack SumSlack(TenonDtype dtype, int64_t terms) { return {Widened(dtype), 64.0L + 2 * terms}; }

Number Plus(Number a, Number b, TenonDtype dtype) {
  if (!IsWhole(dtype)) return a + b;
  const uint64_t wrapped = static_cast<int64_t>(a.real());
  return static_cast<int64_t>(wrapped + static_cast<int64_t>(b.real()));
}

TenonDtype SumDtype(Trial& trial, TenonDtype dtype) {
  return IsWhole(dtype) ? TENON_INT64 : trial.Pick({dtype, Widened(dtype)});
}

Number Reduced(int32_t op, const Tensor& in, const Shape& group, Real p) {
  Number sum = 0;
  Real powers = 0;
  int64_t best = 0, nonzero = 0;
  for (int64_t k = 0; k < std::ssize(group); ++k) {
    const Real value = in.real(group[k]), leader = in.real(group[best]);
    sum = Plus(sum, in.at(group[k]), in.dtype);
    if (op == TENON_REDUCE_NORM) powers += std::pow(std::abs(value), p);
    nonzero += in.at(group[k]) != Number();
    const bool leads = op == TENON_REDUCE_MIN ? value < leader : value > leader;
    if (!std::isnan(leader) && (leads || std::isnan(value))) best = k;
  }
  if (op == TENON_REDUCE_SUM) return sum;
  if (op == TENON_REDUCE_MEAN) return sum / static_cast<Real>(group.size());
  if (op == TENON_REDUCE_NORM) return std::pow(powers, 1 / p);
  if (op == TENON_REDUCE_ANY) return nonzero > 0;
  if (op == TENON_REDUCE_ALL) return nonzero == std::ssize(group);
  return op == TENON_REDUCE_ARGMAX ? best : in.at(group[best]);
}

void Reduce(int32_t op, Trial& trial) {
  const bool sums = op == TENON_REDUCE_SUM,
             floats = op == TENON_REDUCE_MEAN || op == TENON_REDUCE_NORM;
  const bool logical = op == TENON_REDUCE_ANY || op == TENON_REDUCE_ALL;
  const TenonDtype dtype = sums || logical ? trial.AnyDtype()
                           : floats        ? trial.AnyFloat()
                                           : trial.Between(TENON_BOOL, TENON_FLOAT64);
  const Shape shape = trial.AnyShape(0);
  Shape kept = shape;
  for (int64_t& size : kept) size = trial.OneIn(2) ? 1 : size;
  const int64_t terms = Count(shape) / Count(kept);
  Values values = trial.AnyValues(dtype);
  if (logical) {
    const bool any = op == TENON_REDUCE_ANY;
    values = trial.Sprinkled(any ? trial.Integers(0, 0) : trial.Integers(1, 3), 2 * terms,
                             {any ? 2.0L : 0});
    if (IsComplex(dtype)) values = [real = values](int64_t i) { return real(i) * Number(0, 1); };
  } else if (IsFloating(dtype) && trial.OneIn(3)) {
    values = trial.Sprinkled(values, terms + 1, {NAN, -INFINITY});
  }
  const Tensor* in = trial.In("in", shape, dtype, values);
  const Tensor* out = trial.Out("out", kept,
                                logical ? (dtype == TENON_UINT8 ? dtype : TENON_BOOL)
                                : op == TENON_REDUCE_ARGMAX ? TENON_INT64
                                : sums || floats            ? SumDtype(trial, dtype)
                                                            : dtype);
  const double p = op == TENON_REDUCE_NORM ? trial.Pick({2.0, 2.0, 1.0, 3.0, 0.5}) : 0;
  if (p != 0) trial.Note("p ", p);
  if (!trial.Run(&TenonKernels::reduce, {0, op, out, in, p})) return;
  const std::vector<Shape> groups = Groups(shape, kept);
  trial.Expect(
      out, [&](int64_t i) { return Reduced(op, *in, groups[i], p); },
      sums || floats ? SumSlack(dtype, terms) : Slack{});
}

void Scan(Trial& trial) {
  const TenonDtype dtype = trial.AnyDtype(), out_dtype = SumDtype(trial, dtype);
  const Shape shape = trial.AnyShape(1);
  const int dim = trial.Between(0, std::ssize(shape) - 1);
  const bool in_place = dtype == out_dtype && trial.OneIn(3);
  const Tensor* out =
      trial.Out("out", shape, out_dtype, in_place ? trial.AnyValues(dtype) : nullptr);
  const Tensor* in = in_place ? out : trial.In("in", shape, dtype, trial.AnyValues(dtype));
  trial.Note("dim ", dim);
  if (!trial.Run(&TenonKernels::scan, {0, out, in, dim})) return;
  std::vector<Number> sums(Count(shape));
  for (const Shape& line : Lines(shape, dim)) {
    Number sum = 0;
    for (const int64_t i : line) sums[i] = sum = Plus(sum, in->at(i), dtype);
  }
  trial.Expect(out, [&](int64_t i) { return sums[i]; }, SumSlack(dtype, shape[dim]));
}

void Softmax(bool backward, Trial& trial) {
  const TenonDtype dtype = trial.AnyFloat(), out_dtype = trial.Pick({dtype, Widened(dtype)});
  const Shape shape = trial.AnyShape(1);
  const int dim = trial.Between(0, std::ssize(shape) - 1), logarithm = trial.Between(0, 1);
  const std::vector<Shape> lines = Lines(shape, dim);
  trial.Note("dim ", dim, ", logarithm ", logarithm);
  // exp overflows float32 past 88.
  const Real centre = trial.Pick({0, 0, 100, -100});
  Values values = trial.Uniforms(centre - 4, centre + 4);
  if (!backward && trial.OneIn(3)) values = trial.Sprinkled(values, 5, {-INFINITY});
  const Tensor* in = trial.In("in", shape, dtype, values);
  Reals exact(Count(shape));
  for (const Shape& line : lines) {
    Real total = 0;
    for (const int64_t i : line) total += std::exp(in->real(i));
    for (const int64_t i : line) {
      exact[i] = logarithm ? in->real(i) - std::log(total) : std::exp(in->real(i)) / total;
    }
  }
  const Slack slack = SumSlack(dtype, 100 + shape[dim]);
  const Tensor* out = trial.Out("out", shape, out_dtype, backward ? From(exact) : nullptr);
  if (!backward) {
    if (!trial.Run(&TenonKernels::softmax, {0, dim, logarithm, out, in})) return;
    return trial.Expect(out, From(exact), slack);
  }
  const Tensor* grad_out = trial.In("grad_out", shape, out_dtype, trial.Uniforms(-1, 1));
  const Tensor* grad_in = trial.Out("grad_in", shape, dtype);
  if (!trial.Run(&TenonKernels::softmax_backward,
                 {0, dim, logarithm, out, nullptr, grad_out, grad_in})) {
    return;
  }
  for (const Shape& line : lines) {
    Real total = 0;
    for (const int64_t i : line) total += grad_out->real(i) * (logarithm ? 1 : out->real(i));
    for (const int64_t i : line) {
      exact[i] = logarithm ? grad_out->real(i) - std::exp(out->real(i)) * total
                           : out->real(i) * (grad_out->real(i) - total);
    }
  }
  trial.Expect(grad_in, From(exact), slack);
}

void Norm(bool backward, Trial& trial) {
  const TenonDtype dtype = trial.AnyFloat(), wide = Widened(dtype);
  const TenonDtype weight_dtype = trial.Pick({dtype, wide});
  const int64_t columns = trial.Pick({1, 2, 7, 64, 129, 1500});
  const int64_t rows = backward && trial.OneIn(10) ? 0 : trial.Pick({1, 3, columns < 99 ? 70 : 4});
  const Shape shape = {rows, columns};
  const bool centred = !trial.OneIn(3);
  const double epsilon = trial.Pick({0.01, 0.5});
  trial.Note(centred ? "layer norm" : "RMS norm", ", epsilon ", epsilon);
  const auto optional = [&](const char* name) {
    return trial.OneIn(3) ? nullptr
                          : trial.In(name, {columns}, weight_dtype, trial.Uniforms(-2, 2));
  };
  const Tensor *in = trial.In("in", shape, dtype, trial.Uniforms(-1, 3)),
               *weight = optional("weight");
  const auto scale = [&](int64_t i) { return weight ? weight->real(i % columns) : 1; };
  Reals means(rows), rstds(rows), normal(rows * columns);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t begin = row * columns, end = begin + columns;
    Real squares = 0;
    for (int64_t i = begin; centred && i < end; ++i) means[row] += in->real(i) / columns;
    for (int64_t i = begin; i < end; ++i) squares += std::pow(in->real(i) - means[row], 2);
    rstds[row] = 1 / std::sqrt(squares / columns + epsilon);
    for (int64_t i = begin; i < end; ++i) normal[i] = (in->real(i) - means[row]) * rstds[row];
  }
  const Slack slack = SumSlack(dtype, 1000 + 8 * columns);
  const TenonDtype kept = centred ? weight_dtype : wide;
  const Tensor* mean =
      centred ? trial.Out("mean", {rows}, kept, backward ? From(means) : nullptr) : nullptr;
  const Tensor* rstd = trial.Out("rstd", {rows}, kept, backward ? From(rstds) : nullptr);
  if (!backward) {
    const Tensor *bias = optional("bias"), *out = trial.Out("out", shape, dtype);
    if (!trial.Run(&TenonKernels::norm, {0, out, in, weight, bias, mean, rstd, epsilon})) return;
    trial.Expect(mean, From(means), slack);
    trial.Expect(rstd, From(rstds), slack);
    return trial.Expect(
        out, [&](int64_t i) { return normal[i] * scale(i) + (bias ? bias->real(i % columns) : 0); },
        slack);
  }

  const Tensor* grad_out = trial.In("grad_out", shape, dtype, trial.Uniforms(-1, 1));
  const int wanted = rows == 0 ? 6 : trial.Between(1, 7);
  const Tensor* grad_weight =
      weight && wanted & 2 ? trial.Out("grad_weight", {columns}, weight_dtype) : nullptr;
  const Tensor* grad_bias = wanted & 4 ? trial.Out("grad_bias", {columns}, weight_dtype) : nullptr;
  const Tensor* grad_in =
      wanted & 1 || (!grad_weight && !grad_bias) ? trial.Out("grad_in", shape, dtype) : nullptr;
  if (!trial.Run(&TenonKernels::norm_backward,
                 {0, nullptr, in, weight, nullptr, mean, rstd, epsilon, grad_out, grad_in,
                  grad_weight, grad_bias})) {
    return;
  }
  Reals weights(columns), biases(columns), level(rows), along(rows);
  for (int64_t i = 0; i < rows * columns; ++i) {
    // The gradients follow from the statistics as they were given, which may be rounded.
    rstds[i / columns] = rstd->real(i / columns);
    normal[i] = (in->real(i) - (mean ? mean->real(i / columns) : 0)) * rstds[i / columns];
    weights[i % columns] += grad_out->real(i) * normal[i];
    biases[i % columns] += grad_out->real(i);
    level[i / columns] += centred ? grad_out->real(i) * scale(i) / columns : 0;
    along[i / columns] += grad_out->real(i) * scale(i) * normal[i] / columns;
  }
  trial.Expect(grad_weight, From(weights), slack);
  trial.Expect(grad_bias, From(biases), slack);
  const auto exact = [&](int64_t i) {
    const int64_t row = i / columns;
    return rstds[row] * (grad_out->real(i) * scale(i) - level[row] - normal[i] * along[row]);
  };
  trial.Expect(grad_in, exact, slack);
}

}  // namespace

Checks RowChecks() {
  Checks checks;
  for (int32_t op = TENON_REDUCE_SUM;
       const char* name : {"sum", "mean", "min", "max", "argmax", "norm", "any", "all"}) {
    checks.push_back(Trials(Join("kernel.reduce.", name), 100, std::bind_front(Reduce, op++)));
  }
  checks.insert(checks.end(),
                {Trials("kernel.scan", 100, Scan),
                 Trials("kernel.softmax", 80, std::bind_front(Softmax, false)),
                 Trials("kernel.softmax_backward", 80, std::bind_front(Softmax, true)),
                 Trials("kernel.norm", 80, std::bind_front(Norm, false)),
                 Trials("kernel.norm_backward", 80, std::bind_front(Norm, true))});
  return checks;
}

}  // namespace tenon::conformance
