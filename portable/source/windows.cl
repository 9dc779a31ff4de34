// Bodies over windows of an image: pooling, its gradients, and the sum of overlapping patches.
//
// A gradient gathers from the windows that hold its element, so no two items write to one place.

#if defined(COLUMNS_TO_IMAGE)
// The patch that has an element at this tap, or -1.
TENON_FUNCTION i64 patch_of(i64 place, i64 stride, i64 count) {
  return place >= 0 && place % stride == 0 && place / stride < count ? place / stride : -1;
}

BODY {
  T sum = 0;
  for (i64 i = 0; i < size.at[0]; ++i) {
    const i64 row = patch_of(y + padding.at[0] - i * dilation.at[0], stride.at[0], count.at[0]);
    for (i64 j = 0; row >= 0 && j < size.at[1]; ++j) {
      const i64 column =
          patch_of(x + padding.at[1] - j * dilation.at[1], stride.at[1], count.at[1]);
      if (column < 0) continue;
      sum += get(columns, i * tap_steps.at[0] + j * tap_steps.at[1] + row * patch_steps.at[0] +
                              column * patch_steps.at[1]);
    }
  }
  put(out, 0, sum);
}

#else

// An image has three dimensions. `image` and `pooled` are the sizes before and after, and `steps`
// the strides of whichever is read.

typedef struct {
  i64 begin, end;
  i64 padded;  // The length with its padding.
} Range;

#if ADAPTIVE
#define WINDOW(d, o) share(o, pooled.at[d], image.at[d])
#define HOLDERS(d, i) share(i, image.at[d], pooled.at[d])
#else
#define WINDOW(d, o) window(o, size.at[d], stride.at[d], padding.at[d], dilation.at[d], image.at[d])
#define HOLDERS(d, i) \
  holders(i + padding.at[d], (size.at[d] - 1) * dilation.at[d], stride.at[d], pooled.at[d])
#endif

// The places among `others` that overlap place `i` of `own`.
TENON_FUNCTION Range share(i64 i, i64 own, i64 others) {
  const i64 begin = quotient(i * others, own), end = quotient((i + 1) * others + own - 1, own);
  const Range range = {begin, end, end - begin};
  return range;
}

TENON_FUNCTION Range window(i64 o, i64 size, i64 stride, i64 padding, i64 dilation, i64 length) {
  const i64 begin = o * stride - padding,
            end = least(begin + (size - 1) * dilation + 1, length + padding);
  const i64 skipped = begin < 0 ? quotient(dilation - 1 - begin, dilation) * dilation : 0;
  const Range range = {begin + skipped, least(end, length), end - begin};
  return range;
}

TENON_FUNCTION Range holders(i64 place, i64 reach, i64 stride, i64 count) {
  const Range range = {place <= reach ? 0 : quotient(place - reach + stride - 1, stride),
                       least(quotient(place, stride) + 1, count), 0};
  return range;
}

#define EACH(i, range, by) for (i64 i = range.begin; i < range.end; i += by)
#define OFFSET(i, j, k, steps) ((i) * steps.at[0] + (j) * steps.at[1] + (k) * steps.at[2])
#define FLAT(i, j, k) (((i) * image.at[1] + (j)) * image.at[2] + (k))

// `divisor` is the caller's, or 0.
TENON_FUNCTION T count_of(Range a, Range b, Range c, i64 counts_padding, i64 divisor) {
  if (divisor != 0) return (T)divisor;
  if (counts_padding) return (T)(a.padded * b.padded * c.padded);
  return (T)greatest((a.end - a.begin) * (b.end - b.begin) * (c.end - c.begin), 1);
}

#if defined(MAX_POOL)
BODY {
  const Range a = WINDOW(0, z), b = WINDOW(1, y), c = WINDOW(2, x);
  T best = LOWEST;
  i64 index = FLAT(a.begin, b.begin, c.begin);
  EACH(i, a, dilation.at[0]) EACH(j, b, dilation.at[1]) EACH(k, c, dilation.at[2]) {
    const T value = get(in, OFFSET(i, j, k, steps));
    if (value > best || value != value) {
      best = value;
      index = FLAT(i, j, k);
    }
  }
  put(out, 0, best);
  put_long(indices, 0, index);
}
#endif

#if defined(AVERAGE_POOL)
BODY {
  const Range a = WINDOW(0, z), b = WINDOW(1, y), c = WINDOW(2, x);
  T sum = 0;
  EACH(i, a, 1) EACH(j, b, 1) {
    T row = 0;
    EACH(k, c, 1) row += get(in, OFFSET(i, j, k, steps));
    sum += row;
  }
  put(out, 0, sum / count_of(a, b, c, counts_padding, divisor));
}
#endif

#if defined(MAX_POOL_BACKWARD) || defined(AVERAGE_POOL_BACKWARD)
BODY {
  const Range a = HOLDERS(0, z), b = HOLDERS(1, y), c = HOLDERS(2, x);
  T sum = 0;
  EACH(i, a, 1) EACH(j, b, 1) EACH(k, c, 1) {
#if defined(MAX_POOL_BACKWARD)
    if (get_long(indices, OFFSET(i, j, k, index_steps)) != FLAT(z, y, x)) continue;
    sum += get(in, OFFSET(i, j, k, steps));
#else
    sum += get(in, OFFSET(i, j, k, steps)) /
           count_of(WINDOW(0, i), WINDOW(1, j), WINDOW(2, k), counts_padding, divisor);
#endif
  }
  put(out, 0, sum);
}
#endif

#endif
