// Combines TERM along the reduced loops. A job is one SLICE of the terms of one unit.
//
// Where the terms lie along memory, a unit is one result. A team of items shares its terms, or a
// lone item keeps LANES totals, which its compiler can hold in a vector.
// Where the results do (BY_COLUMNS), a unit is up to LANES neighbouring results, for one item.

typedef struct {
  T value;
#if INDEXED
  i64 index;
#endif
} Total;

#if INDEXED
#define TOTAL(value, index) {value, index}
TENON_FUNCTION Total merge(Total a, Total b) {
  const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
  const bool tied = a_nan ? b_nan : a.value == b.value;
  return (tied ? b.index < a.index : b_nan || BEATS(b.value, a.value)) ? b : a;
}
#else
#define TOTAL(value, index) {value}
TENON_FUNCTION Total merge(Total a, Total b) {
  const Total both = {combine(a.value, b.value)};
  return both;
}
#endif

TENON_FUNCTION Total term(PARAMETERS) {
  const Total one = TOTAL((T)(TERM), index);
  return one;
}

TENON_FUNCTION void finish(Total all, i64 part, PARAMETERS) {
  const T total = all.value;
#if INDEXED
  const i64 best = all.index;
#endif
  STATEMENTS
}

// Adds whole batches of the terms `i`, `i + step` and so on, and leaves `i` at the rest.
#if defined(AHEAD)
#define ADD_BATCHES(total, step)                                                           \
  for (; i + (AHEAD - 1) * (step) < end; i += AHEAD * (step)) {                            \
    const i64 j = 0;                                                                       \
    Loaded batch[AHEAD];                                                                   \
    UNROLL for (int u = 0; u < AHEAD; ++u) {                                               \
      const i64 own = i + u * (step);                                                      \
      UNROLL for (int k = 0; k < MOVING; ++k) at[k] = start[k];                            \
      DECODE(at, inner, own, REDUCED_RANK, REDUCED_WORDS, along)                           \
      const Loaded one = {ARGUMENTS};                                                      \
      batch[u] = one;                                                                      \
    }                                                                                      \
    UNROLL for (int u = 0; u < AHEAD; ++u) total = merge(total, term(UNPACKED(batch[u]))); \
  }
#else
#define ADD_BATCHES(total, step)
#endif

#if BY_COLUMNS

#define AT(k) (at[k] + j * across[k])

KERNEL {
  const i64 across[MOVING] = KEPT_STEPS, along[MOVING] = REDUCED_STEPS;
  const Total nothing = TOTAL(IDENTITY, MOST_I64);
  const i64 width = W(KEPT_WORDS), units_in_row = (width + LANES - 1) / LANES;
  const i64 jobs = least(UNITS * PARTS, (GROUP + 1) * ROUNDS * GROUP_SIZE);
  for (i64 job = GROUP * ROUNDS * GROUP_SIZE + ITEM; job < jobs; job += GROUP_SIZE) {
    const i64 part = quotient(job, UNITS), unit = job - part * UNITS;
    const i64 row = quotient(unit, units_in_row), column = (unit - row * units_in_row) * LANES;
    const i64 lanes = LANES == 1 ? 1 : least(LANES, width - column);
    i64 start[MOVING] = {0}, at[MOVING], inner;
    DECODE(start, inner, row * width + column, KEPT_RANK, KEPT_WORDS, across)
    Total totals[LANES];
    for (i64 j = 0; j < lanes; ++j) totals[j] = nothing;
    const i64 end = least(TERMS, (part + 1) * SLICE);
    i64 i = part * SLICE;
    ADD_BATCHES(totals[0], 1)
    for (; i < end; ++i) {
      UNROLL for (int k = 0; k < MOVING; ++k) at[k] = start[k];
      DECODE(at, inner, i, REDUCED_RANK, REDUCED_WORDS, along)
      for (i64 j = 0; j < lanes; ++j) totals[j] = merge(totals[j], term(ARGUMENTS));
    }
    UNROLL for (int k = 0; k < MOVING; ++k) at[k] = start[k];
    for (i64 j = 0; j < lanes; ++j) finish(totals[j], part, ARGUMENTS);
  }
}

#else

#define AT(k) (at[k] + j * along[k])

KERNEL {
#if !SERIAL
  TENON_SHARED Total of_items[GROUP_SIZE];
#endif
  const i64 across[MOVING] = KEPT_STEPS, along[MOVING] = REDUCED_STEPS;
  const Total nothing = TOTAL(IDENTITY, MOST_I64);
  const int team = SERIAL ? 1 : (int)TEAM, member = ITEM & (team - 1);
  for (i64 round = 0; round < (SERIAL ? ROUNDS : 1); ++round) {
    const i64 job = (GROUP * ROUNDS + round) * (GROUP_SIZE / team) + ITEM / team;
    const i64 unit = quotient(job, PARTS), part = job - unit * PARTS;
    const i64 end = unit < UNITS ? least(TERMS, (part + 1) * SLICE) : 0;
    i64 start[MOVING] = {0}, at[MOVING], inner;
    DECODE(start, inner, unit, KEPT_RANK, KEPT_WORDS, across)
    Total total = nothing;
    i64 i = part * SLICE + member;
    ADD_BATCHES(total, team)
    while (i < end) {
      UNROLL for (int k = 0; k < MOVING; ++k) at[k] = start[k];
      DECODE(at, inner, i, REDUCED_RANK, REDUCED_WORDS, along)
      const i64 run = SERIAL ? least(end - i, W(REDUCED_WORDS) - inner) : 1;
      i64 done = 0;
#if LANES > 1
      if (run >= LANES) {
        Total totals[LANES];
        for (int lane = 0; lane < LANES; ++lane) totals[lane] = nothing;
        for (; done + LANES <= run; done += LANES) {
          _Pragma("nounroll") for (int lane = 0; lane < LANES; ++lane) {
            const i64 j = done + lane;
            totals[lane] = merge(totals[lane], term(ARGUMENTS));
          }
        }
        UNROLL for (int apart = LANES / 2; apart > 0; apart /= 2) {
          UNROLL for (int lane = 0; lane < apart; ++lane) {
            totals[lane] = merge(totals[lane], totals[lane + apart]);
          }
        }
        total = merge(total, totals[0]);
      }
#endif
      for (i64 j = done; j < run; ++j) total = merge(total, term(ARGUMENTS));
      i += SERIAL ? run : team;
    }
#if !SERIAL
    of_items[ITEM] = total;
    for (int apart = GROUP_SIZE / 2; apart > 0; apart /= 2) {
      BARRIER();
      if (member < apart && apart < team) {
        of_items[ITEM] = merge(of_items[ITEM], of_items[ITEM + apart]);
      }
    }
    total = of_items[ITEM];
#endif
    const i64 j = 0;
    UNROLL for (int k = 0; k < MOVING; ++k) at[k] = start[k];
    if (unit < UNITS && member == 0) finish(total, part, ARGUMENTS);
  }
}

#endif
