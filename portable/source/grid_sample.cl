// grid_sample, in steps that share a table of taps: for each point of the grid and each corner of
// its cell, a place in the image, a weight, and that weight's slope along each coordinate. A corner
// outside the image has the place `area`. MODE and PADDING have ATen's values.

#define BILINEAR 0
#define NEAREST 1
#define BICUBIC 2
#define ZEROS 0
#define BORDER 1
#define REFLECTION 2

#if defined(FIND_TAPS)
#define SIDE (MODE == BICUBIC ? 4 : MODE == BILINEAR ? 2 : 1)

typedef struct {
  T value, slope;
} Dual;

TENON_FUNCTION Dual brought_inside(Dual x, i64 size, i64 corners) {
  if (PADDING == REFLECTION) {
    const T low = corners ? 0 : R(-0.5), span = (T)(corners ? size - 1 : size);
    const T distance = fabs(x.value - low), rest = fmod(distance, span);
    const bool turned = fmod(floor(distance / span), (T)2) != 0;
    if (turned != (x.value < low)) x.slope = -x.slope;
    x.value = span == 0 ? 0 : (turned ? span - rest : rest) + low;
  }
  if (PADDING != ZEROS && !(x.value > 0 && x.value < (T)(size - 1))) {
    x.value = x.value > 0 ? (T)(size - 1) : 0;
    x.slope = 0;
  }
  return x;
}

// The filter at `x`, and its slope.
TENON_FUNCTION Dual filter(T x, bool before) {
  const T a = R(-0.75), size = fabs(x), sign = before ? 1 : -1;
  Dual f = {1 - size, -sign};
  if (MODE == NEAREST) {
    f.value = 1;
    f.slope = 0;
  } else if (MODE == BICUBIC && size <= 1) {
    f.value = ((a + 2) * size - (a + 3)) * size * size + 1;
    f.slope = sign * (3 * (a + 2) * size - 2 * (a + 3)) * size;
  } else if (MODE == BICUBIC) {
    f.value = (((size - 5) * size + 8) * size - 4) * a;
    f.slope = sign * ((3 * size - 10) * size + 8) * a;
  }
  return f;
}

// The grid lists a point's coordinates from the innermost, and so does `sizes`.
BODY {
  i64 place = 0, pitch = 1, rest = tap;
  bool inside = true;
  Dual factors[DIMS];
  UNROLL for (int d = 0; d < DIMS; ++d) {
    const i64 size = sizes.at[d], number = rest % SIDE - (MODE == BICUBIC);
    const T given = get(grid, d * grid_step), half_span = (T)(corners ? size - 1 : size) / 2;
    Dual x = {corners ? (given + 1) * half_span : ((given + 1) * (T)size - 1) / 2, half_span};
    if (MODE != BICUBIC) x = brought_inside(x, size, corners);
    Dual corner = {(MODE == NEAREST ? rint(x.value) : floor(x.value)) + (T)number, 0};
    factors[d] = filter(x.value - corner.value, number <= 0);
    factors[d].slope *= x.slope;
    if (MODE == BICUBIC) corner = brought_inside(corner, size, corners);
    inside = inside && corner.value >= 0 && corner.value < (T)size;
    if (inside) place += (i64)corner.value * pitch;
    pitch *= size;
    rest /= SIDE;
  }
  put_long(places, 0, inside ? place : pitch);
  UNROLL for (int along = -1; along < DIMS; ++along) {
    T product = 1;
    UNROLL for (int d = 0; d < DIMS; ++d) product *=
        d == along ? factors[d].slope : factors[d].value;
    put(weights, along + 1, inside ? product : 0);
  }
}
#endif

#if defined(SAMPLE) || defined(GRID_GRADIENT)
// The weights of a point's taps are `pitch` apart.
TENON_FUNCTION T sampled(Ref image, i64 start, Ref places, Ref weights, i64 pitch, i64 taps,
                         i64 area) {
  T sum = 0;
  for (i64 tap = 0; tap < taps; ++tap) {
    const i64 place = get_long(places, tap);
    if (place < area) sum += get(weights, tap * pitch) * get(image, start + place);
  }
  return sum;
}
#endif

#if defined(SAMPLE)
BODY { put(out, 0, sampled(image, 0, places, weights, pitch, taps, area)); }
#endif

#if defined(GRID_GRADIENT)
BODY {
  T sum = 0;
  for (i64 c = 0; c < channels; ++c) {
    sum += get(grad, c * grad_step) * sampled(image, c * area, places, weights, pitch, taps, area);
  }
  put(out, 0, sum);
}
#endif
