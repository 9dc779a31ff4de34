#include "portable/general/contract.h"
#include "portable/general/map.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

// out = in * its scales
void Scale(Call& call, const View& out, const View& in, const TenonScales& scales) {
  const View values = scales.values;
  Compute(call, TENON_FLOAT32, out,
          "x * get(scales, quotient(i, rows) * down + quotient(j, columns) * across)",
          {In("x", in), Ref("scales", Starts(Starts(values, 0), 1)), Coordinate("i", out.shape, 0),
           Coordinate("j", out.shape, 1), Long("rows", scales.block_rows),
           Long("columns", scales.block_columns), Long("down", values.strides[0]),
           Long("across", values.strides[1])});
}

}  // namespace

void ScaledMatmul(Call& call, const TenonScaledMatmul& args) {
  const View out = args.out;
  // Scales that are the same all along the sum wait for its end. Any others are applied first.
  const auto prepared = [&](const View& factor, const TenonScales& scales, int summed) {
    const View values = scales.values;
    const int64_t block = summed == 1 ? scales.block_rows : scales.block_columns;
    if (values.shape[summed] == 1 && (block == 1 || values.count() == 1)) {
      return std::pair(factor, values);
    }
    const Dims order = factor.strides[0] < factor.strides[1] ? Dims{1, 0} : Dims{0, 1};
    const View scaled = call.Scratch(factor.shape, TENON_FLOAT32, order);
    Scale(call, scaled, factor, scales);
    return std::pair(scaled, View());
  };
  const auto [a, of_rows] = prepared(args.a, *args.a_scales, 1);
  const auto [b, of_columns] = prepared(args.b, *args.b_scales, 0);
  const View sums = out.dtype == TENON_FLOAT32 ? out : call.Scratch(out.shape, TENON_FLOAT32);
  MatrixProduct(call, sums, a, b);
  Compute(call, TENON_FLOAT32, out, "sum * of_row * of_column + bias",
          {In("sum", sums), InOr("of_row", of_rows, 1), InOr("of_column", of_columns, 1),
           InOr("bias", args.bias, 0)});
}

}  // namespace tenon::portable
