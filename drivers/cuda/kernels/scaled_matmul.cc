// Products of float8 matrices on cuBLASLt.
//
// cuBLASLt applies the scales where the GPU has a mode for them. Otherwise scales by tensor or by
// row are applied to float32 sums. Where it cannot multiply float8 at all, those come from bfloat16
// copies, which are exact.
#include <algorithm>
#include <utility>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/blas.h"
#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {
namespace {

using Modes = std::array<ScaleMode, 2>;

// With the summed dimension last, so b is transposed.
struct Factor {
  int64_t lines() const { return matrix.shape[0]; }
  int64_t depth() const { return matrix.shape[1]; }

  // Whether its scales can be given in this mode. A small matrix may fit several.
  bool Fits(ScaleMode mode) const {
    if (mode == ScaleMode::kTensor) return scales.count() == 1;
    if (mode == ScaleMode::kLine) return Fits(ScaleMode::kTensor) || Has(1, depth());
    return Has(mode == ScaleMode::kPiece ? 1 : kScaleBlock, kScaleBlock);
  }
  bool Has(int64_t down, int64_t across) const {
    return block_lines == std::min(down, lines()) && block_depth == std::min(across, depth());
  }
  // Of a factor that fits kLine.
  int64_t scale_step() const { return scales.count() == 1 ? 0 : scales.strides[0]; }

  // The scales, laid out for a mode that they fit.
  const void* ScalesFor(Call& call, ScaleMode mode) const {
    if (mode == ScaleMode::kLine) {
      return call.DenseInput(scales.As({lines()}, {scale_step()}), TENON_FLOAT32).data;
    }
    if (mode != ScaleMode::kSquare) return call.DenseInput(scales, TENON_FLOAT32, {1, 0}).data;
    const int64_t blocks = scales.shape[1], padded = DivideUp(blocks, 4) * 4;
    if (blocks == padded) return call.DenseInput(scales, TENON_FLOAT32).data;
    const Tensor room = call.Scratch(TENON_FLOAT32, {scales.shape[0], padded});
    Copy(call, room.Narrowed(1, 0, blocks), scales);
    return room.data;
  }

  Tensor matrix, scales;
  int64_t block_lines, block_depth;
};

bool MultipliesFloat8(const Device& device, const Factor& a, const Factor& b) {
  return std::pair(device.properties.major, device.properties.minor) >= std::pair(8, 9) &&
         a.depth() % 16 == 0 && b.lines() % 16 == 0 &&
         (a.matrix.dtype == TENON_FLOAT8_E4M3 || b.matrix.dtype == TENON_FLOAT8_E4M3);
}

std::optional<Modes> ModesFor(const Device& device, const Factor& a, const Factor& b) {
  using enum ScaleMode;
  for (const Modes modes : {Modes{kTensor, kTensor}, Modes{kLine, kLine}, Modes{kPiece, kSquare},
                            Modes{kSquare, kPiece}, Modes{kPiece, kPiece}}) {
    if (a.Fits(modes[0]) && b.Fits(modes[1]) && (modes[0] == kTensor || HasFineScales(device)) &&
        (modes[0] <= kLine || a.lines() % 4 == 0)) {
      return modes;
    }
  }
  return {};
}

Tensor AsBatch(const Tensor& matrix) {
  return matrix.As({1, matrix.shape[0], matrix.shape[1]},
                   {0, matrix.strides[0], matrix.strides[1]});
}

// A row-major result is the column-major product of the transposes, in the other order. Both
// factors must then lie along the sum, which is cuBLASLt's "TN".
class Float8Product {
 public:
  Float8Product(Call& call, const Factor& a, const Factor& b, const std::optional<Modes>& modes,
                bool fast)
      : call_(call),
        first_(call.DenseInput(b.matrix, b.matrix.dtype)),
        second_(call.DenseInput(a.matrix, a.matrix.dtype)),
        problem_{.factors = {ColumnMajor(first_), ColumnMajor(second_)},
                 .transposed = {true, false},
                 .batch = 1,
                 // Block scales are applied as the sum goes, which that mode would skip.
                 .fast_accumulation = fast && (!modes || (*modes)[0] <= ScaleMode::kLine)} {
    if (!modes) return;
    problem_.scale_modes = {(*modes)[1], (*modes)[0]};
    scales_ = {b.ScalesFor(call, (*modes)[1]), a.ScalesFor(call, (*modes)[0])};
  }

  // `out` and `bias` are dense. False if cuBLASLt has no algorithm.
  bool Into(const Tensor& out, const Tensor& bias = {}) {
    problem_.out = ColumnMajor(out);
    const Product product(call_, problem_, {bias.data, scales_});
    return product && product.Run(out.data, first_.data, second_.data);
  }

 private:
  static Matrix ColumnMajor(const Tensor& dense) {
    return *Matrix::Of(AsBatch(dense.Transposed(0, 1)));
  }

  Call& call_;
  Tensor first_, second_;
  Problem problem_;
  std::array<const void*, 2> scales_{};
};

bool MultiplyWidened(Call& call, const Tensor& sums, const Factor& a, const Factor& b) {
  const Tensor left = call.DenseInput(a.matrix, TENON_BFLOAT16);
  const Tensor right = call.DenseInput(b.matrix, TENON_BFLOAT16).Transposed(0, 1);
  Descriptors of;
  return Matmul(call, {0, of(AsBatch(sums)), of(AsBatch(left)), of(AsBatch(right)), nullptr, 1, 0});
}

void Map(Call& call, int32_t op, const Tensor& out, const Tensor& x, const Tensor& y,
         const Tensor& z = {}) {
  Descriptors of;
  constexpr size_t kSize = sizeof(TenonOperand);
  const TenonOperand first{kSize, of(x)}, second{kSize, of(y)}, third{kSize, of(z)};
  RunPortable(call, &TenonKernels::elementwise,
              {0, op, TENON_FLOAT32, of(out), &first, &second, z ? &third : nullptr});
}

}  // namespace

bool ScaledMatmul(Call& call, const TenonScaledMatmul& args) {
  const Tensor out = args.out, bias = args.bias;
  const TenonScales &of_a = *args.a_scales, &of_b = *args.b_scales;
  const Factor a{args.a, of_a.values, of_a.block_rows, of_a.block_columns};
  const Factor b{Tensor(args.b).Transposed(0, 1), Tensor(of_b.values).Transposed(0, 1),
                 of_b.block_columns, of_b.block_rows};
  const bool in_float8 = MultipliesFloat8(call.device(), a, b);
  const std::optional<Modes> modes = in_float8 ? ModesFor(call.device(), a, b) : std::nullopt;
  if ((!modes && !(a.Fits(ScaleMode::kLine) && b.Fits(ScaleMode::kLine))) ||
      !IsFloating(out.dtype) || std::max({a.lines(), b.lines(), a.depth()}) > INT32_MAX) {
    return false;
  }

  Tensor sums;
  if (in_float8) {
    Float8Product product(call, a, b, modes, args.fast_accumulation != 0);
    // With a float32 result, the epilogue would want a bfloat16 bias.
    if (modes && (!bias || (bias.dtype == out.dtype && IsHalf(out.dtype)))) {
      const bool dense = out.IsContiguous() && out.IsAligned(16);
      const Tensor place =
          dense ? out.As(out.shape, DenseStrides(out.shape)) : call.Scratch(out.dtype, out.shape);
      if (product.Into(place, call.DenseInput(bias, bias.dtype))) {
        if (!dense) Copy(call, out, place);
        return true;
      }
    }
    sums = call.Scratch(TENON_FLOAT32, out.shape);
    if (!product.Into(sums)) {
      call.NoteFallback("cuBLASLt", "it has no algorithm for these float8 matrices");
      return false;
    }
  } else {
    sums = call.Scratch(TENON_FLOAT32, out.shape);
    if (!MultiplyWidened(call, sums, a, b)) return false;
  }

  const Tensor added = bias ? bias.As(out.shape, {0, bias.strides[0]}) : Tensor();
  if (modes) {
    bias ? Map(call, TENON_ADD, out, sums, added) : Copy(call, out, sums);
    return true;
  }
  Map(call, TENON_MUL, sums, sums, a.scales.As(out.shape, {a.scale_step(), 0}));
  const Tensor by_column = b.scales.As(out.shape, {0, b.scale_step()});
  bias ? Map(call, TENON_ADDCMUL, out, added, sums, by_column)
       : Map(call, TENON_MUL, out, sums, by_column);
  return true;
}

}  // namespace tenon::cuda
