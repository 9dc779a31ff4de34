// A team of items takes a row: it finds the statistic FIRST, then SECOND if there is one, and then
// runs the statements for each element. Each item loads AHEAD elements before it uses any.

#if !defined(SECOND)
#define SECOND no_second
#endif

TENON_FUNCTION T first_term(PARAMETERS) { return FIRST_TERM; }
TENON_FUNCTION T first_value(T total, PARAMETERS) { return FIRST_VALUE; }
#if defined(SECOND_TERM)
TENON_FUNCTION T second_term(T FIRST, PARAMETERS) { return SECOND_TERM; }
TENON_FUNCTION T second_value(T total, T FIRST, PARAMETERS) { return SECOND_VALUE; }
#endif
TENON_FUNCTION void keep(T FIRST, T SECOND, PARAMETERS) { KEEP; }
TENON_FUNCTION void element(T FIRST, T SECOND, PARAMETERS) { STATEMENTS; }

TENON_FUNCTION T join(int is_max, T a, T b) { return is_max ? maximum(a, b) : a + b; }

#define AT(k) at[k]

// A place past the row's end reads the first of its batch again.
#define LOAD_BATCH                                              \
  Loaded batch[AHEAD];                                          \
  UNROLL for (int u = 0; u < AHEAD; ++u) {                      \
    const i64 term = IN_ROW(u) ? i + u * team : i;              \
    UNROLL for (int k = 0; k < MOVING; ++k) at[k] = start[k];   \
    DECODE(at, inner, term, REDUCED_RANK, REDUCED_WORDS, along) \
    const Loaded one = {ARGUMENTS};                             \
    batch[u] = one;                                             \
  }
#define IN_ROW(u) (i + (u) * team < terms)

// Leaves the team's total in `total`, and `at` on the row's first element.
#define TOTAL_OF(is_max, term_of_loaded)                                     \
  total = (is_max) ? LOWEST : 0;                                             \
  for (int i = member; i < terms; i += AHEAD * team) {                       \
    LOAD_BATCH                                                               \
    T some = (is_max) ? LOWEST : 0;                                          \
    UNROLL for (int u = 0; u < AHEAD; ++u) {                                 \
      const T one = term_of_loaded;                                          \
      some = join(is_max, some, (is_max) || IN_ROW(u) ? one : 0);            \
    }                                                                        \
    total = join(is_max, total, some);                                       \
  }                                                                          \
  of_items[ITEM] = total;                                                    \
  for (int apart = GROUP_SIZE / 2; apart > 0; apart /= 2) {                  \
    BARRIER();                                                               \
    if (member < apart && apart < team) {                                    \
      of_items[ITEM] = join(is_max, of_items[ITEM], of_items[ITEM + apart]); \
    }                                                                        \
  }                                                                          \
  BARRIER();                                                                 \
  total = of_items[ITEM - member];                                           \
  BARRIER();                                                                 \
  UNROLL for (int k = 0; k < MOVING; ++k) at[k] = start[k];

KERNEL {
  TENON_SHARED T of_items[GROUP_SIZE];
  const i64 across[MOVING] = KEPT_STEPS, along[MOVING] = REDUCED_STEPS;
  const int team = (int)TEAM, member = ITEM & (team - 1);
  const i64 row = GROUP * (GROUP_SIZE / team) + ITEM / team, place = least(row, ROWS - 1);
  const int terms = row < ROWS ? (int)TERMS : 0;
  i64 start[MOVING] = {0}, at[MOVING], inner;
  DECODE(start, inner, place, KEPT_RANK, KEPT_WORDS, across)
  T total, second = 0;
  TOTAL_OF(FIRST_IS_MAX, first_term(UNPACKED(batch[u])))
  const T first = first_value(total, ARGUMENTS);
#if defined(SECOND_TERM)
  TOTAL_OF(SECOND_IS_MAX, second_term(first, UNPACKED(batch[u])))
  second = second_value(total, first, ARGUMENTS);
#endif
  if (row < ROWS && member == 0) keep(first, second, ARGUMENTS);
  for (int i = member; i < terms; i += AHEAD * team) {
    LOAD_BATCH
    UNROLL for (int u = 0; u < AHEAD; ++u) {
      if (IN_ROW(u)) element(first, second, UNPACKED(batch[u]));
    }
  }
}
