// Bodies that walk along one dimension, for portable/general/lines.cc. Their Refs are at the starts
// of lines, and scratch lines are contiguous.

// Scratch that is known to be int64.
#define LONG_AT(r, i) ((TENON_GLOBAL i64*)r.base)[r.at + (i)]

#if defined(SCAN)
// One chunk of a line. The first pass writes only its total, and the last starts from `carries`,
// the scan of those totals.
BODY {
  const T before = chunk > 0 && !totals_only ? get(carries, chunk - 1) : IDENTITY;
  const i64 end = least(length, (chunk + 1) * CHUNK_LENGTH);
  T total = IDENTITY;
  for (i64 i = chunk * CHUNK_LENGTH; i < end; ++i) {
    total = combine(total, get(in, i * in_step));
    if (!totals_only || i == end - 1) {
      put(out, (totals_only ? chunk : i) * out_step, combine(before, total));
    }
  }
}
#endif

#if defined(SORT_RUNS)
// An integer in the same order. The zeros are equal, and so are all NaNs.
TENON_FUNCTION i64 key_of(T value) {
#if T_DTYPE == DT_INT64
  return value;
#else
#if T_DTYPE == DT_FLOAT64
  DoubleBits both;
  both.value = value;
  const i64 bits = both.bits, size = bits & MOST_I64;
#else
  const i64 bits = (int)bits_of_float(value), size = bits & 0x7fffffff;
#endif
  return value != value ? MOST_I64 : bits < 0 ? -size : size;
#endif
}

// Sorts one short run by insertion.
BODY {
  const i64 begin = run * RUN_LENGTH, end = least(length, begin + RUN_LENGTH);
  for (i64 i = begin; i < end; ++i) {
    const i64 key = key_of(get(in, i * in_step)) ^ flip;
    i64 place = i;
    for (; place > begin && LONG_AT(keys, place - 1) > key; --place) {
      LONG_AT(keys, place) = LONG_AT(keys, place - 1);
      LONG_AT(order, place) = LONG_AT(order, place - 1);
    }
    LONG_AT(keys, place) = key;
    LONG_AT(order, place) = i;
  }
}
#endif

#if defined(SORT_MERGE)
// Writes one piece of the merge of two runs of `width`. A binary search finds how many of the
// earlier results came from the left run.
BODY {
  const i64 pair = quotient(job, pieces), begin = (job - pair * pieces) * piece;
  const i64 left = pair * 2 * width, right = left + width;
  const i64 lefts = least(least(width, limit), length - left);
  const i64 rights = greatest(least(least(width, limit), length - right), 0);
  const i64 end = least(least(lefts + rights, limit), begin + piece);
  if (begin >= end) return;
  i64 low = greatest(0, begin - rights), high = least(begin, lefts);
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (LONG_AT(old_keys, left + middle) <= LONG_AT(old_keys, right + begin - middle - 1)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  for (i64 i = begin; i < end; ++i) {
    const i64 a = left + low, b = right + i - low;
    const bool from_left =
        i - low >= rights || (low < lefts && LONG_AT(old_keys, a) <= LONG_AT(old_keys, b));
    LONG_AT(keys, left + i) = LONG_AT(old_keys, from_left ? a : b);
    LONG_AT(order, left + i) = LONG_AT(old_order, from_left ? a : b);
    low += from_left;
  }
}
#endif

#if defined(SCATTER)
// `keys` are a line's sorted indices, with -1 for bad ones.
BODY {
  const i64 index = LONG_AT(keys, first);
  if (index < 0 || (first > 0 && LONG_AT(keys, first - 1) == index)) return;
  i64 end = first;
#if defined(REDUCER)
  // In two levels, since one index may have millions of terms.
  T total = includes_table ? get(table, index * table_step) : IDENTITY, recent = IDENTITY;
  for (; end < length && LONG_AT(keys, end) == index; ++end) {
    recent = combine(recent, get(values, LONG_AT(order, end) * values_step));
    if ((end - first) % 1024 != 1023) continue;
    total = combine(total, recent);
    recent = IDENTITY;
  }
  total = combine(total, recent);
  const T count = (T)(end - first + includes_table);
#if FLOATING
  if (averages) total /= count;
#else
  if (averages) total = floor_divide(narrow(total, table.dtype), count);
#endif
#else
  while (end < length && LONG_AT(keys, end) == index) ++end;
  const T total = get(values, LONG_AT(order, end - 1) * values_step);
#endif
  put(table, index * table_step, total);
}
#endif
