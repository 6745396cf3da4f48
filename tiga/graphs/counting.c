/* Counts how often each column occurs, on several threads. The columns have been checked. */

#include <stdint.h>

#define COUNT(name, column_t)                                                      \
  int64_t name(const column_t *columns, int64_t edges, int64_t *counts) {          \
    for (int64_t edge = 0; edge < edges; edge++) {                                 \
      if (edge + 32 < edges) __builtin_prefetch(&counts[columns[edge + 32]], 1);   \
      __atomic_fetch_add(&counts[columns[edge]], 1, __ATOMIC_RELAXED);             \
    }                                                                              \
    return 0;                                                                      \
  }

COUNT(count_int32, int32_t)
COUNT(count_int64, int64_t)
