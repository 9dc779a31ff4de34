// Padding and interpolation along one dimension, from `inputs` places to `outputs`. Each result is
// a weighted sum of a few inputs, its taps. METHOD has the values of Method in
// ops/portable/resampling.cc, and the coordinates are ATen's.

#define REFLECT 0
#define REPLICATE 1
#define NEAREST 2
#define NEAREST_EXACT 3
#define LINEAR 4
#define CUBIC 5
#define SMOOTH_LINEAR 6
#define SMOOTH_CUBIC 7

// A tap's place is `first` plus its number, brought into the input.
typedef struct {
  i64 first, count;
#if METHOD >= LINEAR
  T centre, factor;
#endif
} Taps;

#if METHOD >= LINEAR
// Antialiasing widens the filter by the scale.
#define STRETCH (METHOD >= SMOOTH_LINEAR && scale > 1 ? scale : 1)
#define REACH ((METHOD == CUBIC || METHOD == SMOOTH_CUBIC ? 2 : 1) * STRETCH)

TENON_FUNCTION T weight_of(Taps taps, i64 number, T scale) {
  const T x = fabs((T)(taps.first + number) - taps.centre) / STRETCH;
  if (METHOD == LINEAR || METHOD == SMOOTH_LINEAR) return maximum(1 - x, 0) * taps.factor;
  const T a = METHOD == CUBIC ? R(-0.75) : R(-0.5);
  const T near = ((a + 2) * x - (a + 3)) * x * x + 1, far = (((x - 5) * x + 8) * x - 4) * a;
  return (x < 1 ? near : x < 2 ? far : 0) * taps.factor;
}
#endif

TENON_FUNCTION Taps taps_of(i64 o, PARAMETERS) {
  Taps taps;
  taps.count = 1;
#if METHOD == REFLECT
  const i64 place = o < left ? left - o : o - left;
  taps.first = place < inputs ? place : 2 * (inputs - 1) - place;
#elif METHOD == REPLICATE
  taps.first = o - left;
#elif METHOD < LINEAR
  taps.first =
      (i64)(((float)o + (METHOD == NEAREST ? 0.0f : 0.5f)) * float_of_bits((u32)scale_bits));
#elif METHOD < SMOOTH_LINEAR
  taps.factor = 1;
  taps.centre = corners ? scale * (T)o : scale * ((T)o + R(0.5)) - R(0.5);
  if (METHOD == LINEAR) taps.centre = minimum(maximum(taps.centre, 0), (T)(inputs - 1));
  taps.first = (i64)floor(taps.centre) - (METHOD == CUBIC);
  taps.count = METHOD == CUBIC ? 4 : 2;
#else
  const T middle = scale * ((T)o + R(0.5));
  taps.factor = 1;
  taps.centre = middle - R(0.5);
  taps.first = greatest((i64)(middle - REACH + R(0.5)), 0);
  taps.count = least((i64)(middle + REACH + R(0.5)), inputs) - taps.first;
  T total = 0;
  for (i64 number = 0; number < taps.count; ++number) total += weight_of(taps, number, scale);
  if (total != 0) taps.factor = 1 / total;
#endif
  return taps;
}

#define PLACE(number) least(greatest(taps.first + (number), 0), inputs - 1)
#define TAPS(o) \
  taps_of(o, compute, out, in, i, stride, inputs, outputs, left, corners, scale_bits, scale)

#if defined(FORWARD)
BODY {
  const Taps taps = TAPS(i);
#if METHOD < LINEAR
  put(out, 0, get(in, PLACE(0) * stride));
#else
  T sum = 0;
  for (i64 number = 0; number < taps.count; ++number) {
    sum += weight_of(taps, number, scale) * get(in, PLACE(number) * stride);
  }
  put(out, 0, sum);
#endif
}
#endif

#if defined(BACKWARD)
// It looks through all the results that may have a tap at this input, and a few more.
BODY {
#if METHOD <= REPLICATE
  const i64 right = outputs - inputs - left;
  const i64 begin = i <= greatest(left, 0) ? 0 : i + left;
  const i64 end = i >= inputs - 1 - greatest(right, 0) ? outputs : i + left + 1;
#else
#if METHOD < LINEAR
  const T reach = 1;
#else
  const T reach = REACH;
#endif
  // The margin covers the rounding of large coordinates.
  const T margin = reach + 1 + (T)i * R(1e-6);
  const i64 begin = (T)i <= margin || scale == 0 ? 0 : (i64)(((T)i - margin) / scale) - 1;
  const i64 end =
      (T)(inputs - i) <= margin || scale == 0 ? outputs : (i64)(((T)i + margin) / scale) + 2;
#endif
  T sum = 0;
  for (i64 o = greatest(begin, 0); o < least(end, outputs); ++o) {
    const Taps taps = TAPS(o);
    for (i64 number = 0; number < taps.count; ++number) {
      if (PLACE(number) != i) continue;
#if METHOD < LINEAR
      sum += get(in, o * stride);
#else
      sum += weight_of(taps, number, scale) * get(in, o * stride);
#endif
    }
  }
  put(out, 0, sum);
}
#endif
