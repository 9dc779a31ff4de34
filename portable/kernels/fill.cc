#include <cmath>

#include "portable/general/map.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void Fill(Call& call, const TenonFill& args) {
  const View out = args.out;
  const TenonScalar &start = *args.start, *step = args.step;
  if (drivers::IsComplex(out.dtype)) {
    DeclineUnless(step == nullptr);
    Compute(call, Wide(out.dtype), out.Part(0), "x", {Number("x", start.real)});
    Compute(call, Wide(out.dtype), out.Part(1), "x", {Number("x", start.imaginary)});
    return;
  }
  if (step == nullptr) return Compute(call, Wide(out.dtype), out, "x", {Number("x", start)});
  // Whole numbers need no float64, which a device may lack.
  const auto is_whole = [](double value) {
    return value == std::trunc(value) && std::abs(value) < 0x1p52;
  };
  const bool whole =
      !drivers::IsFloating(out.dtype) ||
      (is_whole(start.real) && is_whole(step->real * out.count()) && is_whole(step->real));
  Compute(call, whole ? TENON_INT64 : TENON_FLOAT64, out, "start + (T)i * by",
          {Number("start", start), Number("by", *step), Position("i", out.shape)});
}

}  // namespace tenon::portable
