// Runs the body for each element. A group has CHUNK of them. Its items take turns, so that together
// they read neighbouring memory. A lone item takes whole runs of the innermost loop instead.

#if defined(STATEMENTS)
BODY{STATEMENTS}
#endif

#if defined(AHEAD)

#define AT(k) at[k]

KERNEL {
  const i64 steps[MOVING] = LOOP_STEPS;
  const i64 end = least(COUNT, (GROUP + 1) * CHUNK);
  for (i64 first = GROUP * CHUNK + ITEM; first < end; first += AHEAD * GROUP_SIZE) {
    const int room = (int)least(end - first, AHEAD * GROUP_SIZE);
    Loaded batch[AHEAD];
    UNROLL for (int u = 0; u < AHEAD; ++u) {
      // A place past the end reads the first again.
      const i64 i = first + (u * GROUP_SIZE < room ? u * GROUP_SIZE : 0);
      i64 at[MOVING] = {0}, inner;
      DECODE(at, inner, i, LOOP_RANK, LOOP_WORDS, steps)
      const Loaded one = {ARGUMENTS};
      batch[u] = one;
    }
    UNROLL for (int u = 0; u < AHEAD; ++u) {
      if (u * GROUP_SIZE < room) body(UNPACKED(batch[u]));
    }
  }
}

#else

#define AT(k) (at[k] + j * steps[k])

KERNEL {
  const i64 steps[MOVING] = LOOP_STEPS;
  const i64 end = least(COUNT, (GROUP + 1) * CHUNK);
  for (i64 i = GROUP * CHUNK + ITEM; i < end;) {
    i64 at[MOVING] = {0}, inner;
    DECODE(at, inner, i, LOOP_RANK, LOOP_WORDS, steps)
    const i64 run = SERIAL && SPECIALISED ? least(end - i, W(LOOP_WORDS) - inner) : 1;
    for (i64 j = 0; j < run; ++j) body(ARGUMENTS);
    i += SERIAL ? run : GROUP_SIZE;
  }
}

#endif
