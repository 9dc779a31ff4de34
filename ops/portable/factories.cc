// Operators that make a tensor from a formula of its indices.
#include <cmath>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

bool Sized(const Tensor& out, at::IntArrayRef shape) {
  return (out.numel() == 0 || out.sizes() == shape) && out.resize_(shape).defined();
}

bool Rectangle(int64_t rows, int64_t columns, const Tensor& out) {
  if (rows < 0 || columns < 0 || !Is(out, kAnyDtype) || !Sized(out, {rows, columns})) return false;
  return out.zero_().diagonal().fill_(1).defined();
}
bool Square(int64_t rows, const Tensor& out) { return Rectangle(rows, rows, out); }

// From whichever end is nearer, so that both are exact.
bool Spaced(const Scalar& start, const Scalar& end, int64_t steps, std::optional<double> base,
            const Tensor& out) {
  const ScalarType dtype = out.scalar_type();
  if (steps < 0 || !Is(out, kFloats) || !Fits(start, dtype) || !Fits(end, dtype) ||
      !Sized(out, {steps}))
    return false;
  const double step = steps > 1 ? (end.toDouble() - start.toDouble()) / double(steps - 1) : 0;
  return Run({out}, [&](Call& call) {
    const std::string place = "2 * i < last + 1 ? start + (T)i * by : end - (T)(last - i) * by";
    Compute(call, call.has_float64() ? TENON_FLOAT64 : Wide(out), ViewOf(out),
            base ? "pow(base, " + place + ")" : place,
            {Position("i", {steps}), Number("start", start), Number("end", end), Number("by", step),
             Number("base", base.value_or(0)), Long("last", steps - 1)});
  });
}
bool Linear(const Scalar& start, const Scalar& end, int64_t steps, const Tensor& out) {
  return Spaced(start, end, steps, {}, out);
}
bool Logarithmic(const Scalar& start, const Scalar& end, int64_t steps, double base,
                 const Tensor& out) {
  return Spaced(start, end, steps, base, out);
}

bool EmptyRange(const Scalar& start, const Scalar& end, const Scalar& step, const Tensor& out) {
  return Is(out, kOrdered) && !start.isComplex() && !end.isComplex() && !step.isComplex() &&
         std::abs(start.toDouble()) < 0x1p52 && start.toDouble() == end.toDouble() &&
         std::abs(step.toDouble()) >= 1 && Sized(out, {0});
}

const PortableTable kFactories("Factories", {
                                                {"eye.out", Typed(Square)},
                                                {"eye.m_out", Typed(Rectangle)},
                                                {"linspace.out", Typed(Linear)},
                                                {"logspace.out", Typed(Logarithmic)},
                                                {"arange.start_out", Typed(EmptyRange)},
                                            });

}  // namespace
}  // namespace tenon::portable
