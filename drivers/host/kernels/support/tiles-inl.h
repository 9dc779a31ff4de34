// The tile kernels, compiled once for each of Highway's targets. They use the compiler's vectors,
// which may be wider than the processor's, so any machine can test the shape for AVX-512.
#if defined(TENON_DRIVERS_HOST_KERNELS_SUPPORT_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_DRIVERS_HOST_KERNELS_SUPPORT_TILES_INL_H_
#undef TENON_DRIVERS_HOST_KERNELS_SUPPORT_TILES_INL_H_
#else
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_TILES_INL_H_
#endif

#include <cstring>

#include "drivers/host/kernels/support/tiles.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::host::HWY_NAMESPACE {

// The sums take 12 of AVX2's 16 registers, and 24 of AVX-512's 32.
template <int lanes>
class TileKernels {
 public:
  static constexpr int kRows = lanes == 16 ? 8 : 6, kVectors = lanes == 16 ? 3 : 2;

  template <int vectors = kVectors>
  static void Multiply(const Strip& s) {
    if constexpr (vectors > 1) {
      if (s.columns <= (vectors - 1) * lanes) return Multiply<vectors - 1>(s);
    }
    Place at = {s.out, s.a, s.b, s.added, s.b_pitch, s.next.first, s.next.runs, 0};
    // Lines that came any earlier would be evicted by `a`.
    const int64_t fetching_terms = s.next.runs * s.next.lines_per_run * kTermsPerFetch + s.terms;
    int64_t left = s.rows;
    for (; left >= kRows; left -= kRows) {
      if (s.panel != nullptr && left == s.rows) {
        Tile<kRows, vectors, Duty::kCopy>(s, at);
        at.b = s.panel;
        at.b_pitch = kVectors * lanes;
      } else if (at.runs_left > 0 && left / kRows * s.terms < fetching_terms) {
        Tile<kRows, vectors, Duty::kFetch>(s, at);
      } else {
        Tile<kRows, vectors, Duty::kNone>(s, at);
      }
      at.out += kRows * s.out_pitch;
      at.a += s.a_tile_stride;
      at.added += kRows * s.added_pitch;
    }
    LastTile<kRows - 1, vectors>(s, at, left);
  }

 private:
  static constexpr int kTermsPerFetch = 8, kTermsAhead = 8;

  // NOLINTBEGIN(modernize-use-using): g++ drops a dependent size from an alias.
  typedef float Vector __attribute__((vector_size(lanes * sizeof(float))));
  typedef float Unaligned
      __attribute__((vector_size(lanes * sizeof(float)), aligned(4), may_alias));
  // NOLINTEND(modernize-use-using)

  enum class Duty { kNone, kFetch, kCopy };

  struct Place {
    float* out;
    const float *a, *b, *added;
    int64_t b_pitch;
    const char* run;
    int64_t runs_left, line;
  };

  template <int rows, int vectors>
  static HWY_INLINE void LastTile(const Strip& s, Place& at, int64_t left) {
    if constexpr (rows > 0) {
      left == rows ? Tile<rows, vectors, Duty::kFetch>(s, at)
                   : LastTile<rows - 1, vectors>(s, at, left);
    }
  }

  template <int rows, int vectors, Duty duty>
  static HWY_NOINLINE void Tile(const Strip& s, Place& at) {
    Vector sums[rows][vectors];
    const int64_t out_pitch = s.out_pitch, columns = s.columns;
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 3
      for (int v = 0; v < vectors; ++v) {
        sums[r][v] = Vector{};
        if (v * lanes % 16 == 0) __builtin_prefetch(at.out + r * out_pitch + v * lanes);
      }
      __builtin_prefetch(at.out + r * out_pitch + columns - 1);
    }
    const float *a = at.a, *b = at.b;
    const int64_t row_stride = s.a_row_stride, term_stride = s.a_term_stride, pitch = at.b_pitch;
    int64_t left = s.terms;
    if constexpr (duty == Duty::kCopy) {
      for (float* copy = s.panel; left > 0;
           --left, a += term_stride, b += pitch, copy += kVectors * lanes) {
#pragma GCC unroll 3
        for (int v = 0; v < vectors; ++v) {
          if (v * lanes % 16 == 0) __builtin_prefetch(b + kTermsAhead * pitch + v * lanes);
          *reinterpret_cast<Unaligned*>(copy + v * lanes) =
              *reinterpret_cast<const Unaligned*>(b + v * lanes);
        }
        Add(sums, a, row_stride, copy);
      }
    }
    if constexpr (duty == Duty::kFetch) {
      for (; left >= kTermsPerFetch && at.runs_left > 0; left -= kTermsPerFetch) {
        __builtin_prefetch(at.run + at.line * CacheLines::kBytes, 0, 2);
        if (++at.line == s.next.lines_per_run) {
          at.line = 0;
          at.run += s.next.pitch;
          --at.runs_left;
        }
#pragma GCC unroll 2
        for (int i = 0; i < kTermsPerFetch; ++i, a += term_stride, b += pitch) {
          Add(sums, a, row_stride, b);
        }
      }
    }
#pragma GCC unroll 4
    for (; left > 0; --left, a += term_stride, b += pitch) Add(sums, a, row_stride, b);

    const float alpha = s.alpha, beta = s.beta;
    if (columns == vectors * lanes) {
      return Store(sums, alpha, at.out, out_pitch, beta, at.added, s.added_pitch);
    }
    float whole[rows][vectors * lanes];
    Store(sums, alpha, whole[0], vectors * lanes, 0, nullptr, 0);
    StorePart(s, at, whole[0], vectors * lanes, rows);
  }

  template <int rows, int vectors>
  static HWY_INLINE void Add(Vector (&sums)[rows][vectors], const float* a, int64_t row_stride,
                             const float* b) {
    Vector terms[vectors];
#pragma GCC unroll 3
    for (int v = 0; v < vectors; ++v) {
      // A panel of 48 columns does not stay in the first-level cache.
      if constexpr (lanes == 16) __builtin_prefetch(b + (kTermsAhead * kVectors + v) * lanes);
      terms[v] = *reinterpret_cast<const Unaligned*>(b + v * lanes);
    }
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 3
      for (int v = 0; v < vectors; ++v) sums[r][v] += terms[v] * a[r * row_stride];
    }
  }

  template <int rows, int vectors>
  static HWY_INLINE void Store(Vector (&sums)[rows][vectors], float alpha, float* out,
                               int64_t out_pitch, float beta, const float* added,
                               int64_t added_pitch) {
    if (alpha != 1) {
#pragma GCC unroll 24
      for (int i = 0; i < rows * vectors; ++i) sums[i / vectors][i % vectors] *= alpha;
    }
    if (beta != 0) {
#pragma GCC unroll 24
      for (int i = 0; i < rows * vectors; ++i) {
        const float* from = added + i / vectors * added_pitch + i % vectors * lanes;
        sums[i / vectors][i % vectors] += *reinterpret_cast<const Unaligned*>(from) * beta;
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      float* to = out + i / vectors * out_pitch + i % vectors * lanes;
      *reinterpret_cast<Unaligned*>(to) = sums[i / vectors][i % vectors];
    }
  }

  static HWY_NOINLINE void StorePart(const Strip& s, Place at, const float* whole, int64_t pitch,
                                     int rows) {
    for (int r = 0; r < rows; ++r, whole += pitch) {
      float* out = at.out + r * s.out_pitch;
      if (s.beta == 0) {
        std::memcpy(out, whole, s.columns * sizeof(float));
        continue;
      }
      const float* added = at.added + r * s.added_pitch;
      for (int64_t i = 0; i < s.columns; ++i) out[i] = whole[i] + added[i] * s.beta;
    }
  }
};

template <int lanes>
inline constexpr Tiles kTiles = {.lanes = lanes,
                                 .rows = TileKernels<lanes>::kRows,
                                 .columns = lanes * TileKernels<lanes>::kVectors,
                                 .block_rows = 288,
                                 .block_terms = lanes == 16 ? 384 : 768,
                                 .multiply = TileKernels<lanes>::Multiply};

}  // namespace tenon::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_TILES_INL_H_
