/* How often each column occurs, and the sum of its weights. The columns have been checked. */

#include <stdint.h>

/* Several threads may count at once. */
#define COUNT(name, column_t)                                                      \
  int64_t name(const column_t *columns, int64_t edges, int64_t *counts) {          \
    for (int64_t edge = 0; edge < edges; edge++) {                                 \
      if (edge + 32 < edges) __builtin_prefetch(&counts[columns[edge + 32]], 1);   \
      __atomic_fetch_add(&counts[columns[edge]], 1, __ATOMIC_RELAXED);             \
    }                                                                              \
    return 0;                                                                      \
  }

/* On one thread, so that the sums are rounded in the edges' order. */
#define WEIGH(name, column_t)                                                                  \
  int64_t name(const column_t *columns, int64_t edges, const double *weights, double *sums) {  \
    for (int64_t edge = 0; edge < edges; edge++) {                                             \
      if (edge + 64 < edges) __builtin_prefetch(&sums[columns[edge + 64]], 1);                 \
      sums[columns[edge]] += weights[edge];                                                    \
    }                                                                                          \
    return 0;                                                                                  \
  }

COUNT(count_int32, int32_t)
COUNT(count_int64, int64_t)
WEIGH(weigh_int32, int32_t)
WEIGH(weigh_int64, int64_t)
