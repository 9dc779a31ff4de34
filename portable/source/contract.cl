// A tile of a contraction's result, for each group.
//
// The group copies TILE_K terms of a and of b at a time into shared arrays. That step alone knows
// dtypes, strides and the window. Each item then multiplies blocks of ROWS by COLUMNS, whose sums
// fit in registers: one block on a GPU, and all of them where the item is alone.

#if VECTOR > 1
typedef T Vector __attribute__((vector_size(VECTOR * sizeof(T))));
#else
typedef T Vector;
#endif

// Passing vectors also tells LLVM to use registers of their whole width.
TENON_FUNCTION Vector multiply_add(T a, Vector b, Vector sum) { return a * b + sum; }

#define COLUMNS (VECTORS * VECTOR)
#define BLOCK_ROWS (TILE_M / ROWS)
#define BLOCKS (BLOCK_ROWS * (TILE_N / COLUMNS))
#define OWN_BLOCKS ((BLOCKS + GROUP_SIZE - 1) / GROUP_SIZE)

// An axis has these words.
#define SIZE 0
#define IN_A 1
#define IN_B 2
#define IN_OUT 3
#define IN_BIAS 4
#define IN_WINDOW 5

// Adds to place[f] what element `index` of some axes has in each field f of theirs.
#define LOCATE(place, index, first, axes, fields)             \
  {                                                           \
    i64 rest = index;                                         \
    UNROLL for (int d = (axes) - 1; d >= 0; --d) {            \
      const int word = (first) + d * (fields);                \
      const i64 outer = d == 0 ? 0 : quotient(rest, W(word)); \
      UNROLL for (int f = 1; f < (fields); ++f) {             \
        place[f] += (rest - outer * W(word)) * W(word + f);   \
      }                                                       \
      rest = outer;                                           \
    }                                                         \
  }

// The items share two nested loops, with neighbours along the inner one.
#define SPAN (GROUP_SIZE < 16 ? GROUP_SIZE : 16)
#define SHARE(outer, outer_count, inner, inner_count)                              \
  for (int outer = ITEM / SPAN; outer < (outer_count); outer += GROUP_SIZE / SPAN) \
    for (int inner = ITEM % SPAN; inner < (inner_count); inner += SPAN)

// The padding keeps a walk down a column out of any one cache set or bank.
#if A_ALONG_K
#define A_TILE(m, k) a_tile[(m) * (TILE_K + 1) + (k)]
#else
#define A_TILE(m, k) a_tile[(k) * (TILE_M + 1) + (m)]
#endif
#define B_PITCH (TILE_N / VECTOR + 1)
#define B_TILE(k, n) b_tile.elements[(k) * B_PITCH * VECTOR + (n)]

typedef union {
  Vector vectors[TILE_K * B_PITCH];
  T elements[TILE_K * B_PITCH * VECTOR];
} TileOfB;

typedef union {
  Vector vectors[ROWS][VECTORS];
  T elements[ROWS][COLUMNS];
} Block;

#if WINDOWED
#define A_AT(m, k) ((m) * W(M_AXIS + IN_A) + k_in_a[k])
#define INSIDE(d, k, n) ((u32)(k_window[d][k] + n_window[d][n]) < (u32)W(WINDOW + 3 + d))
#define B_VALUE(k, n) \
  (INSIDE(0, k, n) & INSIDE(1, k, n) & INSIDE(2, k, n) ? get(b, k_in_b[k] + n_in_b[n]) : 0)
#define OUT_AT(n) n_in_out[n]
#define BIAS_AT(n) n_in_bias[n]
#else
#if A_ALONG_K
#define A_AT(m, k) ((m) * W(M_AXIS + IN_A) + (k0 + (k)) * A_STEP)
#else
#define A_AT(m, k) ((m) * A_STEP + (k0 + (k)) * W(K_AXES + IN_A))
#endif
#if B_ALONG_K
#define B_VALUE(k, n) get(b, (k0 + (k)) * B_STEP + (n0 + (n)) * W(N_AXES + IN_B))
#else
#define B_VALUE(k, n) get(b, (k0 + (k)) * W(K_AXES + IN_B) + (n0 + (n)) * B_STEP)
#endif
#define OUT_AT(n) ((n0 + (n)) * OUT_STEP)
#define BIAS_AT(n) ((n0 + (n)) * BIAS_STEP)
#endif

KERNEL {
  TENON_SHARED T a_tile[(TILE_M + 1) * (TILE_K + 1)];
  TENON_SHARED TileOfB b_tile;
#if WINDOWED
  TENON_SHARED i64 k_in_a[TILE_K], k_in_b[TILE_K];
  TENON_SHARED i64 n_in_b[TILE_N], n_in_out[TILE_N], n_in_bias[TILE_N];
  TENON_SHARED int k_window[3][TILE_K], n_window[3][TILE_N];
#endif
  const i64 across = (ALL_COLUMNS + TILE_N - 1) / TILE_N;
  const i64 down = quotient(W(M_AXIS + SIZE) + HEIGHT - 1, HEIGHT);
  const i64 line = quotient(GROUP, across), matrix = quotient(line, down);
  const i64 batch = quotient(matrix, PARTS), part = matrix - batch * PARTS;
  const i64 n0 = (GROUP - line * across) * TILE_N, m0 = (line - matrix * down) * HEIGHT;
  const int rows = (int)least(HEIGHT, W(M_AXIS + SIZE) - m0);
  const int columns = (int)least(TILE_N, ALL_COLUMNS - n0);
  // A block that hangs over the edge works on zeros there.
  const int block_rows = (rows + ROWS - 1) / ROWS,
            block_columns = (columns + COLUMNS - 1) / COLUMNS;
  const int blocks = block_rows * block_columns;

  i64 start[5] = {0};
  LOCATE(start, batch, BATCH_AXES, 3, 5)
  LOCATE(start, m0, M_AXIS, 1, 5)
  Ref a = A, b = B, out = OUT, bias = BIAS;
  a.at = start[IN_A];
  b.at = start[IN_B];
  out.at = start[IN_OUT] + part * PART_STRIDE;
  bias.at = start[IN_BIAS];

#if WINDOWED
  for (int n = ITEM; n < columns; n += GROUP_SIZE) {
    i64 place[8] = {0};
    LOCATE(place, n0 + n, N_AXES, 4, 8)
    n_in_b[n] = place[IN_B];
    n_in_out[n] = place[IN_OUT];
    n_in_bias[n] = place[IN_BIAS];
    UNROLL for (int d = 0; d < 3; ++d) n_window[d][n] = (int)(W(WINDOW + d) + place[IN_WINDOW + d]);
  }
#endif
  const i64 end = least(DEPTH, (part + 1) * SLICE);
  const int deepest = (int)least(TILE_K, end - part * SLICE);
  SHARE(k, deepest, m, block_rows * ROWS - rows) A_TILE(rows + m, k) = 0;
  SHARE(k, deepest, n, block_columns * COLUMNS - columns) B_TILE(k, columns + n) = 0;
  // The languages have no one way to write a vector of zeros.
  Block empty;
  UNROLL for (int c = 0; c < VECTOR; ++c) empty.elements[0][c] = 0;
  const Vector zeros = empty.vectors[0][0];
  Block totals[OWN_BLOCKS];
  for (int own = 0; own < OWN_BLOCKS && (!SERIAL || own < blocks); ++own) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      UNROLL for (int v = 0; v < VECTORS; ++v) totals[own].vectors[r][v] = zeros;
    }
  }

  for (i64 k0 = part * SLICE; k0 < end; k0 += TILE_K) {
    const int depth = (int)least(TILE_K, end - k0);
#if WINDOWED
    for (int k = ITEM; k < depth; k += GROUP_SIZE) {
      i64 place[8] = {0};
      LOCATE(place, k0 + k, K_AXES, 4, 8)
      k_in_a[k] = place[IN_A];
      k_in_b[k] = place[IN_B];
      UNROLL for (int d = 0; d < 3; ++d) k_window[d][k] = (int)place[IN_WINDOW + d];
    }
#endif
    BARRIER();
#if A_ALONG_K
    SHARE(m, rows, k, depth) A_TILE(m, k) = get(a, A_AT(m, k));
#else
    SHARE(k, depth, m, rows) A_TILE(m, k) = get(a, A_AT(m, k));
#endif
#if B_ALONG_K
    SHARE(n, columns, k, depth) B_TILE(k, n) = B_VALUE(k, n);
#else
    SHARE(k, depth, n, columns) B_TILE(k, n) = B_VALUE(k, n);
#endif
    BARRIER();
    for (int own = 0; own < OWN_BLOCKS && own * GROUP_SIZE + ITEM < blocks; ++own) {
      const int block = own * GROUP_SIZE + ITEM;
      // A lone item keeps its columns of b in cache. Neighbours on a GPU write neighbouring
      // results.
      const int m = (SERIAL ? block % block_rows : block / block_columns) * ROWS;
      const int first = (SERIAL ? block / block_rows : block % block_columns) * VECTORS;
      Vector sums[ROWS][VECTORS];
      UNROLL for (int r = 0; r < ROWS; ++r) {
        UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = zeros;
      }
      for (i64 k = 0; k < depth; ++k) {
        UNROLL for (int r = 0; r < ROWS; ++r) {
          UNROLL for (int v = 0; v < VECTORS; ++v) {
            sums[r][v] = multiply_add(A_TILE((i64)m + r, k),
                                      b_tile.vectors[k * B_PITCH + first + v], sums[r][v]);
          }
        }
      }
      UNROLL for (int r = 0; r < ROWS; ++r) {
        UNROLL for (int v = 0; v < VECTORS; ++v) totals[own].vectors[r][v] += sums[r][v];
      }
    }
  }

  BARRIER();
  const T alpha = number(ALPHA), beta = number(BETA);
  for (int own = 0; own < OWN_BLOCKS && own * GROUP_SIZE + ITEM < blocks; ++own) {
    const int block = own * GROUP_SIZE + ITEM;
    const int m = (SERIAL ? block % block_rows : block / block_columns) * ROWS;
    const int n = (SERIAL ? block / block_rows : block % block_columns) * COLUMNS;
    const int width = (int)least(COLUMNS, columns - n);
    for (int r = 0; r < ROWS && m + r < rows; ++r) {
      // The row of the bias is read before any is written, since it may be the result's.
      T values[COLUMNS];
      for (int c = 0; c < COLUMNS; ++c) values[c] = alpha * totals[own].elements[r][c];
      if (beta != 0) {
        const i64 bias_row = (m + r) * W(M_AXIS + IN_BIAS);
        for (int c = 0; c < width; ++c) values[c] += beta * get(bias, bias_row + BIAS_AT(n + c));
      }
      const i64 out_row = (m + r) * W(M_AXIS + IN_OUT);
      for (int c = 0; c < width; ++c) put(out, out_row + OUT_AT(n + c), values[c]);
    }
  }
}
