/* Products of the vectors of many edges with one matrix, and sums of their outer products.

   An element of a product is one chain of multiply-adds, in the order of the summed axis. It has
   the same bits whichever vectors share its block, so a backward pass finds what a `max` chose.

   Dense vectors are multiplied six at a time, by a strip of the matrix that stays in the cache.
   A vector that is mostly zeros, as the gradient of a `max` is, takes only the rows that it needs.
   That changes no bit, unless the other factor has an infinity or a NaN; then none is skipped. */

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LANES (VECTOR_BYTES / (int)sizeof(REAL))
#define TILE_ROWS 6 /* by two vectors: with the operands, that fills sixteen registers */
#define SPARSE 4    /* a vector is sparse if at most one in so many elements is not zero */
#define UNROLLED _Pragma("GCC unroll 16")
#define HELPER static inline __attribute__((always_inline))
#define ROUTINE static __attribute__((noinline))

typedef REAL vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(REAL)), may_alias));
typedef NAMED(outer_sum) outer_sum;

HELPER vector multiply_add(REAL a, vector b, vector sum) {
#if defined(__FMA__) || defined(__aarch64__)
  vector result;
  _Pragma("omp simd") for (int lane = 0; lane < LANES; lane++)
    result[lane] = sizeof a == sizeof(float) ? __builtin_fmaf(a, b[lane], sum[lane])
                                             : __builtin_fma(a, b[lane], sum[lane]);
  return result;
#else
  return a * b + sum;
#endif
}

/* Write a vector, or only the `room` elements that are left of a row. */
HELPER void put(REAL *to, long room, vector sum) {
  sum += 0; /* a term that was skipped would have turned -0 into 0 */
  if (room >= LANES) *(vector *)to = sum;
  else if (room > 0) __builtin_memcpy(to, (vector[]){sum}, room * sizeof(REAL));
}

ROUTINE int all_finite(const REAL *x, long count) {
  int faults = 0;
  for (long i = 0; i < count; i++) faults |= x[i] - x[i] != 0;
  return !faults;
}

/* List where `x` is not zero, and return how often. For a vector that is not sparse, return -1. */
ROUTINE long sparse_terms(const REAL *x, long length, int *terms) {
  int count = 0;
  for (long i = 0; i < length; i++) count += x[i] != 0;
  if (count * SPARSE > length) return -1;
  long first = 0, listed = 0;
  for (; first + 64 <= length && listed < count; first += 64) {
    unsigned low = 0, high = 0;
    for (int i = 0; i < 32; i++) {
      low |= (unsigned)(x[first + i] != 0) << i;
      high |= (unsigned)(x[first + 32 + i] != 0) << i;
    }
    for (unsigned long long bits = (unsigned long long)high << 32 | low; bits; bits &= bits - 1)
      terms[listed++] = first + __builtin_ctzll(bits);
  }
  for (; listed < count; first++) {
    terms[listed] = first;
    listed += x[first] != 0;
  }
  return count;
}

/* Two vectors' width of the results of six rows. The elements of a row are `step` apart. */
HELPER void tile(const REAL *const *rows, long step, long depth, const REAL *matrix,
                 long pitch, vector sums[TILE_ROWS][2]) {
  UNROLLED for (int i = 0; i < TILE_ROWS; i++) sums[i][0] = sums[i][1] = (vector){0};
  for (long k = 0; k < depth; k++, matrix += pitch) {
    vector left = *(const vector *)matrix, right = *(const vector *)(matrix + LANES);
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
      sums[i][0] = multiply_add(rows[i][k * step], left, sums[i][0]);
      sums[i][1] = multiply_add(rows[i][k * step], right, sums[i][1]);
    }
  }
}

/* So many `vectors` of one row's result, from the listed terms alone. */
HELPER void strip(const REAL *row, const int *terms, long count, const REAL *matrix,
                  long pitch, REAL *result, long room, int vectors) {
  vector sums[8];
  UNROLLED for (int j = 0; j < vectors; j++) sums[j] = (vector){0};
  for (long n = 0; n < count; n++) {
    const vector *chosen = (const vector *)(matrix + terms[n] * pitch);
    UNROLLED for (int j = 0; j < vectors; j++)
      sums[j] = multiply_add(row[terms[n]], chosen[j], sums[j]);
  }
  UNROLLED for (int j = 0; j < vectors; j++)
    put(result + j * LANES, room - j * LANES, sums[j]);
}

ROUTINE void multiply_terms(const REAL *row, const int *terms, long count,
                            const REAL *matrix, long pitch, REAL *result, long width) {
  long j = 0;
  for (; j + 8 * LANES <= width; j += 8 * LANES)
    strip(row, terms, count, matrix + j, pitch, result + j, 8 * LANES, 8);
  for (; j < width; j += 2 * LANES)
    strip(row, terms, count, matrix + j, pitch, result + j, width - j, 2);
}

/* The rows that are `chosen`, whose `count` is a multiple of TILE_ROWS. */
ROUTINE void multiply_dense(const REAL *rows, const int *chosen, long count, long depth,
                            const REAL *matrix, long pitch, REAL *results, long width) {
  for (long j = 0; j < width; j += 2 * LANES)
    for (const int *six = chosen; six < chosen + count; six += TILE_ROWS) {
      const REAL *starts[TILE_ROWS];
      vector sums[TILE_ROWS][2];
      UNROLLED for (int i = 0; i < TILE_ROWS; i++) starts[i] = rows + six[i] * depth;
      tile(starts, 1, depth, matrix + j, pitch, sums);
      UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        put(results + six[i] * width + j, width - j, sums[i][0]);
        put(results + six[i] * width + j + LANES, width - j - LANES, sums[i][1]);
      }
    }
}

ROUTINE void multiply(const REAL *rows, long count, long depth, const REAL *matrix,
                      long pitch, int is_finite, REAL *results, long width) {
  int terms[depth], dense[count + TILE_ROWS];
  long waiting = 0;
  for (long i = 0; i < count; i++) {
    long listed = is_finite ? sparse_terms(rows + i * depth, depth, terms) : -1;
    if (listed < 0) dense[waiting++] = i;
    else multiply_terms(rows + i * depth, terms, listed, matrix, pitch, results + i * width, width);
  }
  if (waiting % TILE_ROWS == 1) { /* a tile for one row would take longer */
    long i = dense[--waiting];
    for (long k = 0; k < depth; k++) terms[k] = k;
    multiply_terms(rows + i * depth, terms, depth, matrix, pitch, results + i * width, width);
  }
  for (; waiting % TILE_ROWS; waiting++) dense[waiting] = dense[waiting - 1];
  multiply_dense(rows, dense, waiting, depth, matrix, pitch, results, width);
}

/* The pairs that wait are one product: their columns, transposed, times their rows. */
ROUTINE void add_waiting(outer_sum *to) {
  long height = to->height, pitch = to->pitch;
  for (long j = 0; to->waiting && j < to->width; j += 2 * LANES)
    for (long top = 0; top < height; top += TILE_ROWS) {
      const REAL *starts[TILE_ROWS];
      vector sums[TILE_ROWS][2];
      UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        starts[i] = to->columns + (top + i < height ? top + i : top);
      tile(starts, height, to->waiting, to->rows + j, pitch, sums);
      UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        if (top + i < height) {
          vector *sum = (vector *)(to->sum + (top + i) * pitch + j);
          sum[0] += sums[i][0], sum[1] += sums[i][1];
        }
    }
  to->waiting = 0;
}

HELPER void add_pair(outer_sum *to, const REAL *column, const REAL *restrict row) {
  int terms[to->height];
  long count = sparse_terms(column, to->height, terms), width = to->width;
  if (count < 0 || !all_finite(row, width)) {
    __builtin_memcpy(to->columns + to->waiting * to->height, column, to->height * sizeof(REAL));
    __builtin_memcpy(to->rows + to->waiting * to->pitch, row, width * sizeof(REAL));
    if (++to->waiting == to->block) add_waiting(to);
    return;
  }
  for (long n = 0; n < count; n++) {
    REAL *restrict sum = to->sum + terms[n] * to->pitch, factor = column[terms[n]];
    for (long j = 0; j < width; j++) sum[j] += factor * row[j];
  }
}

ROUTINE void move_sum(outer_sum *from, double *total, long down, long across) {
  add_waiting(from);
  for (long left = 0; left < from->width; left += 8) /* few cache lines, if `total` is transposed */
    for (long i = 0; i < from->height; i++)
      for (long j = left; j < left + 8 && j < from->width; j++)
        total[i * down + j * across] += from->sum[i * from->pitch + j];
  __builtin_memset(from->sum, 0, from->height * from->pitch * sizeof(REAL));
  from->terms = 0;
}

ROUTINE long add_outer(outer_sum *to, const REAL *columns, const REAL *rows, long count) {
  for (long i = 0; i < count; i++) add_pair(to, columns + i * to->height, rows + i * to->width);
  return to->terms += count;
}

const NAMED(routines) table = {all_finite, multiply, add_outer, move_sum};
