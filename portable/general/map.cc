#include "portable/general/map.h"

#include <algorithm>

#include "portable/general/loops.h"

namespace tenon::portable {

constexpr int64_t kMostItems = 1 << 30;  // Well within what Call::Add takes.
constexpr int64_t kAhead = 8;

void Map(Call& call, TenonDtype compute, const Dims& shape, const Code& code,
         const Operands& operands, int64_t cost) {
  const int64_t count = drivers::CountOf(shape);
  if (count == 0) return;
  cost = std::max<int64_t>(cost, 1);
  const std::vector<Dims> strides = BroadcastStrides(shape, operands);
  Program program(call, compute, count >= kWorthSpecialising / cost);
  // A core needs some microseconds of work to be worth waking, and a GPU's item a few loads.
  const bool loads_ahead = !call.serial() && program.specialised() && cost == 1;
  const int64_t each = loads_ahead ? kAhead : CeilDiv(call.serial() ? 16384 : 4, cost);
  if (loads_ahead) program.Define("AHEAD", kAhead);
  if (!call.serial() && count <= INT32_MAX) program.Define("FEW_ELEMENTS");
  const int64_t chunk = call.target().group_size * std::max(each, CeilDiv(count, kMostItems));
  program.Argument("COUNT", count);
  program.Argument("CHUNK", chunk);
  Loops(shape, strides).Describe(program, "LOOP", 4);
  PassAll(program, operands, strides);
  program.Launch("map.cl", code, CeilDiv(count, chunk));
}

void Compute(Call& call, TenonDtype compute, const View& out, std::string_view expression,
             Operands operands) {
  operands.insert(operands.begin(), Ref("out", out));
  Map(call, compute, out.shape, Formula(expression), operands);
}

void Copy(Call& call, const View& out, const View& in) {
  if (out.dtype == in.dtype) {
    return Compute(call, TENON_INT64, Bits(out), "x", {In("x", Bits(in))});
  }
  const bool from_complex = drivers::IsComplex(in.dtype);
  const TenonDtype compute = std::max(Wide(out.dtype), Wide(in.dtype));
  const View real = from_complex ? in.Part(0) : in, imaginary = from_complex ? in.Part(1) : View();
  if (drivers::IsComplex(out.dtype)) {
    Compute(call, compute, out.Part(0), "x", {In("x", real)});
    Compute(call, compute, out.Part(1), "x", {InOr("x", imaginary, 0)});
  } else if (from_complex && out.dtype == TENON_BOOL) {
    Compute(call, compute, out, "x != 0 || y != 0", {In("x", real), In("y", imaginary)});
  } else {
    Compute(call, compute, out, "x", {In("x", real)});
  }
}

}  // namespace tenon::portable
