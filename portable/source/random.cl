// Random numbers, as tenon/driver.h defines them for TenonRandom.

// w(k) at a position: one output of Philox4x32-10.
TENON_FUNCTION u32 random_word(i64 seed, i64 position, u32 k) {
  const u64 counter = (u64)position >> 2;
  u32 c0 = (u32)counter, c1 = (u32)(counter >> 32), c2 = k, c3 = 0;
  u32 key0 = (u32)seed, key1 = (u32)((u64)seed >> 32);
  UNROLL for (int pass = 0; pass < 10; ++pass) {
    const u64 even = (u64)c0 * 0xd2511f53u, odd = (u64)c2 * 0xcd9e8d57u;
    c0 = (u32)(odd >> 32) ^ c1 ^ key0;
    c1 = (u32)odd;
    c2 = (u32)(even >> 32) ^ c3 ^ key1;
    c3 = (u32)even;
    key0 += 0x9e3779b9u;
    key1 += 0xbb67ae85u;
  }
  const u32 which = (u32)position & 3u;
  return which == 0 ? c0 : which == 1 ? c1 : which == 2 ? c2 : c3;
}

TENON_FUNCTION u64 random_bits(i64 seed, i64 position, u32 k) {
  return (u64)random_word(seed, position, k) << 32 | random_word(seed, position, k + 2);
}

#if FLOATING
// u(k), in [0, 1).
TENON_FUNCTION T random_unit(i64 seed, i64 position, u32 k) {
#if T_DTYPE == DT_FLOAT64
  return (T)(i64)(random_bits(seed, position, k) >> 11) / 9007199254740992.0;
#else
  return (T)(int)(random_word(seed, position, k) >> 8) * 5.9604644775390625e-8f;
#endif
}

// In (0, 1), with all its precision near 0, where a distribution's tail comes from.
TENON_FUNCTION T random_open_unit(i64 seed, i64 position) {
  const T unit =
      ((T)(i64)(random_bits(seed, position, 0) >> 1) + R(0.5)) * R(1.0842021724855044e-19);
  return unit < 1 ? unit : nextafter((T)1, (T)0);
}

TENON_FUNCTION T random_uniform(i64 seed, i64 position, T low, T high, int dtype) {
  const T drawn = low + (high - low) * random_unit(seed, position, 0);
  return rounded(drawn, dtype) == rounded(high, dtype) ? low : drawn;
}

TENON_FUNCTION T random_normal(i64 seed, i64 position, T mean, T deviation) {
  return mean + deviation * sqrt(-2 * log(1 - random_unit(seed, position, 0))) *
                    cos(2 * PI * random_unit(seed, position, 1));
}
#endif

#if defined(DRAW_CATEGORY)
// `sums` are the running sums of `p`. Their rounding must not let a category of probability 0 win.
BODY {
  const T drawn = random_unit(seed, offset + i, 0) * get(sums, length - 1);
  i64 low = 0, high = length - 1;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (get(sums, middle) <= drawn) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  while (low > 0 && get(p, low * stride) == 0) --low;
  put_long(out, 0, low);
}
#endif
