// One column of one bag. MODE is ATen's: 0 adds, 1 averages and 2 takes the maximum.

#if defined(EMBEDDING_BAG)
BODY {
  // An earlier launch reports bad offsets. As in ATen, the last bag takes all that are left.
  const i64 begin = greatest(get_long(starts, bag), 0);
  const i64 end = bag + 1 < bags ? least(get_long(starts, bag + 1), token_count) : token_count;
  T total = 0;
  i64 size = 0, winner = 0;
  for (i64 i = begin; i < end; ++i) {
    const i64 token = checked(fault, get_long(tokens, i), rows, 0);
    if (token < 0 || token == padding) continue;
    const T value = get(column, token * stride);
    if (MODE != 2) {
      total += scaled ? get(scales, i) * value : value;
    } else if (size == 0 || value > total) {
      total = value;
      winner = token;
    }
    ++size;
  }
  put(out, 0, MODE == 1 && size > 0 ? total / (T)size : total);
  if (MODE == 2) put_long(winners, 0, winner);
  if (place == 0) put_long(sizes, 0, size);
}
#endif
