// Runs the body on one chunk of one of several dense tensors, or reduces that chunk.
//
// Each row of words has a count of elements, and then a word for each operand: a number, or a slot
// among the pointers together with an offset from that.

#if defined(REDUCER)
TENON_FUNCTION T term(PARAMETERS) { return TERM; }
TENON_FUNCTION void finish(T total, i64 part, PARAMETERS){STATEMENTS}
#elif defined(STATEMENTS)
BODY{STATEMENTS}
#endif

KERNEL {
#if defined(REDUCER) && !SERIAL
  TENON_SHARED T of_items[GROUP_SIZE];
#endif
  const i64 chunk = (i64)1 << CHUNK_BITS;
  i64 part = GROUP;
  int first = ROWS;
  for (; part << CHUNK_BITS >= W(first); first += ROW_WORDS) {
    part -= (W(first) + chunk - 1) >> CHUNK_BITS;
  }
  TENON_GLOBAL char* const slots[] = SLOTS;
  i64 row[ROW_WORDS];
  TENON_GLOBAL char* row_base[ROW_WORDS];
  UNROLL for (int k = 0; k < ROW_WORDS; ++k) {
    row[k] = W(first + k);
    const u32 slot = (u32)((u64)row[k] >> SLOT_SHIFT);
#if SERIAL
    row_base[k] = slots[slot < SLOT_COUNT ? slot : 0];
#else
    // To index the array, every item of a GPU would first write it to memory.
    row_base[k] = slots[0];
    UNROLL for (u32 s = 1; s < SLOT_COUNT; ++s) {
      TENON_GLOBAL char* const other = slots[s];
      row_base[k] = slot == s ? other : row_base[k];
    }
#endif
    row_base[k] += row[k] & (((i64)1 << SLOT_SHIFT) - 1);
  }
  const i64 end = least(row[0], (part + 1) * chunk);
  i64 done = part * chunk;

  // Runs `statement` for this item's elements, each as `batch[u]`, but for a rest of under a batch.
#if SERIAL
#define IN_BATCHES(statement)
#else
#define IN_BATCHES(statement)                                    \
  for (; done + 4 * GROUP_SIZE <= end; done += 4 * GROUP_SIZE) { \
    Loaded batch[4];                                             \
    UNROLL for (int u = 0; u < 4; ++u) {                         \
      const i64 at = done + ITEM + u * GROUP_SIZE;               \
      const Loaded one = {ARGUMENTS};                            \
      batch[u] = one;                                            \
    }                                                            \
    UNROLL for (int u = 0; u < 4; ++u) statement;                \
  }
#endif

#if !defined(REDUCER)
  IN_BATCHES(body(UNPACKED(batch[u])))
  for (i64 at = done + ITEM; at < end; at += GROUP_SIZE) body(ARGUMENTS);
#else
  T total = IDENTITY;
#if SERIAL
#define LANES 64
  T totals[LANES];
  for (int lane = 0; lane < LANES; ++lane) totals[lane] = IDENTITY;
  for (; done < end; done += LANES) {
    for (i64 at = done; at < least(end, done + LANES); ++at) {
      totals[at - done] = combine(totals[at - done], term(ARGUMENTS));
    }
  }
  for (int lane = 0; lane < LANES; ++lane) total = combine(total, totals[lane]);
#else
  IN_BATCHES(total = combine(total, term(UNPACKED(batch[u]))))
  for (i64 at = done + ITEM; at < end; at += GROUP_SIZE) total = combine(total, term(ARGUMENTS));
  of_items[ITEM] = total;
  for (int apart = GROUP_SIZE / 2; apart > 0; apart /= 2) {
    BARRIER();
    if (ITEM < apart) of_items[ITEM] = combine(of_items[ITEM], of_items[ITEM + apart]);
  }
  total = of_items[ITEM];
#endif
  const i64 at = 0;
  if (ITEM == 0) finish(total, part, ARGUMENTS);
#endif
}
