#include "drivers/host/kernels/support/packing.h"

#include <algorithm>

#include "drivers/host/kernels/support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "drivers/host/kernels/support/packing.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::host::HWY_NAMESPACE {
namespace {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

namespace hn = hwy::HWY_NAMESPACE;
// AVX-512 uses eight lanes too, so that there is one version to test.
constexpr hn::FixedTag<float, 8> kEight;
using Vector = hn::Vec<decltype(kEight)>;

template <typename Narrow>
HWY_INLINE Vector Widen(Narrow values) {
  if constexpr (sizeof(hn::TFromV<Narrow>) == sizeof(float)) {
    return values;
  } else {
    return hn::PromoteTo(kEight, values);
  }
}

template <typename T>
HWY_INLINE Vector Load(const T* from) {
  return Widen(hn::LoadU(hn::FixedTag<T, 8>(), from));
}

// The first `count`, and then zeros.
template <typename T>
HWY_INLINE Vector LoadSome(const T* from, int64_t count) {
  return Widen(hn::LoadN(hn::FixedTag<T, 8>(), from, std::max<int64_t>(count, 0)));
}

// Four values from each of two places.
template <typename T>
HWY_INLINE Vector LoadHalves(const T* lower, const T* upper) {
  const hn::FixedTag<T, 4> four;
  return Widen(hn::Combine(hn::FixedTag<T, 8>(), hn::LoadU(four, upper), hn::LoadU(four, lower)));
}

template <typename T>
HWY_INLINE void Store(T* to, Vector values) {
  const hn::FixedTag<T, 8> tag;
  if constexpr (sizeof(T) == sizeof(float)) {
    hn::StoreU(values, tag, to);
  } else {
    hn::StoreU(hn::DemoteTo(tag, values), tag, to);
  }
}

// Eight runs of four values become four rows of eight.
template <typename To, typename From>
HWY_INLINE void Turn(To* to, int64_t to_pitch, const From* from, int64_t pitch) {
  const hn::Repartition<double, decltype(kEight)> pairs;
  const auto run = [&](int i)
                       HWY_ATTR { return LoadHalves(from + i * pitch, from + (i + 4) * pitch); };
  const auto store_two = [&](int i, Vector first, Vector second) HWY_ATTR {
    const auto x = hn::BitCast(pairs, first), y = hn::BitCast(pairs, second);
    Store(to + i * to_pitch, hn::BitCast(kEight, hn::InterleaveLower(pairs, x, y)));
    Store(to + (i + 1) * to_pitch, hn::BitCast(kEight, hn::InterleaveUpper(pairs, x, y)));
  };
  const Vector a = run(0), b = run(1), c = run(2), d = run(3);
  store_two(0, hn::InterleaveLower(kEight, a, b), hn::InterleaveLower(kEight, c, d));
  store_two(2, hn::InterleaveUpper(kEight, a, b), hn::InterleaveUpper(kEight, c, d));
}

template <typename To, typename From>
void TurnAll(To* to, int64_t pitch, const Matrices& block) {
  const auto* from = reinterpret_cast<const From*>(block.data);
  const int64_t rows = block.rows, columns = block.columns, stride = block.column_stride;
  if (rows < 4 || columns < 8) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        to[i * pitch + j] = hwy::ConvertScalarTo<To>(from[j * stride + i]);
      }
    }
    return;
  }
  // At a ragged edge, the last turn overlaps the one before.
  for (int64_t next = 0; next < columns; next += 8) {
    const int64_t j = std::min(next, columns - 8);
    const auto turn = [&](int64_t i) HWY_ATTR {
      Turn(to + i * pitch + j, pitch, from + j * stride + i, stride);
    };
    for (int64_t i = 0; i < rows - 4; i += 4) turn(i);
    turn(rows - 4);
  }
}

template <typename T>
void PanelOf(float* to, int64_t pitch, int64_t lanes, const Matrices& block) {
  const int64_t rows = block.rows, columns = block.columns;
  const int64_t whole = columns / 8 * 8, padded = CeilingOf(columns, lanes) * lanes;
  if (block.column_stride != 1 && columns > 1) {
    for (int64_t j = whole; j < padded; j += 8) {
      for (int64_t i = 0; i < rows; ++i) Store(to + i * pitch + j, hn::Zero(kEight));
    }
    return TurnAll<float, T>(to, pitch, block);
  }
  const auto* from = reinterpret_cast<const T*>(block.data);
  const int64_t stride = block.row_stride;
  constexpr int64_t kRowsAhead = 12;
  for (int64_t i = 0; i < rows; ++i, to += pitch, from += stride) {
    int64_t j = 0;
    for (; j < whole; j += 8) {
      __builtin_prefetch(from + kRowsAhead * stride + j);
      Store(to + j, Load(from + j));
    }
    for (; j < padded; j += 8) Store(to + j, LoadSome(from + j, columns - j));
  }
}

template <typename T>
void ColumnsOf(float* to, int64_t tile_rows, int64_t tile_stride, const Matrices& block) {
  // Enough to fill whole cache lines of each tile, and few enough to read as streams.
  constexpr int64_t kRun = 8;
  const int64_t rows = block.rows, stride = block.column_stride;
  for (int64_t first = 0; first < block.columns; first += kRun) {
    const int64_t count = std::min(kRun, block.columns - first);
    const T* from = reinterpret_cast<const T*>(block.data) + first * stride;
    float* tile = to + first * tile_rows;
    for (int64_t i = 0; i < rows; i += tile_rows, tile += tile_stride) {
      // What a store writes past its column, the next one overwrites.
      if (i + 8 <= rows) {
        for (int64_t j = 0; j < count; ++j) {
          __builtin_prefetch(from + (j + kRun) * stride + i);
          Store(tile + j * tile_rows, Load(from + j * stride + i));
        }
      } else {
        for (int64_t j = 0; j < count; ++j) {
          Store(tile + j * tile_rows, LoadSome(from + j * stride + i, rows - i));
        }
      }
    }
  }
}

void Panel(float* to, int64_t pitch, int64_t lanes, const Matrices& from) {
  if (from.dtype == TENON_FLOAT32) return PanelOf<float>(to, pitch, lanes, from);
  if (from.dtype == TENON_FLOAT16) return PanelOf<hwy::float16_t>(to, pitch, lanes, from);
  PanelOf<hwy::bfloat16_t>(to, pitch, lanes, from);
}

void Columns(float* to, int64_t rows, int64_t stride, const Matrices& from) {
  if (from.dtype == TENON_FLOAT32) return ColumnsOf<float>(to, rows, stride, from);
  if (from.dtype == TENON_FLOAT16) return ColumnsOf<hwy::float16_t>(to, rows, stride, from);
  ColumnsOf<hwy::bfloat16_t>(to, rows, stride, from);
}

void Block(const Matrices& to, const Matrices& from) {
  const auto turn = [&]<typename To, typename From>(To, From) HWY_ATTR {
    TurnAll<To, From>(reinterpret_cast<To*>(to.data), to.row_stride, from);
  };
  if (to.dtype == TENON_FLOAT16) return turn(hwy::float16_t(), float());
  if (to.dtype == TENON_BFLOAT16) return turn(hwy::bfloat16_t(), float());
  if (from.dtype == TENON_FLOAT16) return turn(float(), hwy::float16_t());
  if (from.dtype == TENON_BFLOAT16) return turn(float(), hwy::bfloat16_t());
  turn(float(), float());
}

#else

// This target has no tiles.
void Panel(float*, int64_t, int64_t, const Matrices&) { HWY_ABORT("no tiles to pack for"); }
void Columns(float*, int64_t, int64_t, const Matrices&) { HWY_ABORT("no tiles to pack for"); }
void Block(const Matrices&, const Matrices&) { HWY_ABORT("no tiles to pack for"); }

#endif

}  // namespace
}  // namespace tenon::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::host {

HWY_EXPORT(Panel);
HWY_EXPORT(Columns);
HWY_EXPORT(Block);

void PackPanel(float* to, int64_t pitch, int64_t lanes, const Matrices& from) {
  HWY_DYNAMIC_DISPATCH(Panel)(to, pitch, lanes, from);
}

void PackColumns(float* to, int64_t tile_rows, int64_t tile_stride, const Matrices& from) {
  HWY_DYNAMIC_DISPATCH(Columns)(to, tile_rows, tile_stride, from);
}

void CopyBlock(const TenonCore* core, const Matrices& to, const Matrices& from) {
  if (to.column_stride == 1 && from.column_stride != 1 && from.row_stride == 1) {
    HWY_DYNAMIC_DISPATCH(Block)(to, from);
  } else if (to.column_stride != 1 && to.row_stride == 1 && from.column_stride == 1) {
    HWY_DYNAMIC_DISPATCH(Block)(to.Transposed(), from.Transposed());
  } else {
    CopyMatrices(core, to, from);
  }
}

}  // namespace tenon::host
#endif
