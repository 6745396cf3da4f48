/* Union-find over one block of rows, which starts at `first`. A parent is never a later row.
   Earlier rows count as roots, and an edge between two of them is left for an earlier block. */

#include <stdint.h>

static inline int64_t root_of(int64_t *parents, int64_t first, int64_t row) {
  while (row >= first && parents[row - first] != row) {
    int64_t parent = parents[row - first];
    row = parents[row - first] = parent >= first ? parents[parent - first] : parent;
  }
  return row;
}

/* Moves the edges that are left to the front of `ends`, and returns their number. */
int64_t join(int64_t *parents, int64_t first, int64_t *ends, int64_t count) {
  int64_t left = 0;
  for (int64_t edge = 0; edge < count; edge++) {
    if (edge + 16 < count && ends[2 * edge + 32] >= first)
      __builtin_prefetch(&parents[ends[2 * edge + 32] - first]);
    int64_t a = root_of(parents, first, ends[2 * edge]);
    int64_t b = root_of(parents, first, ends[2 * edge + 1]);
    int64_t low = a < b ? a : b, high = a < b ? b : a;
    if (high >= first) {
      parents[high - first] = low;
    } else if (low != high) {
      ends[2 * left] = low;
      ends[2 * left++ + 1] = high;
    }
  }
  return left;
}

/* Points each row at its root. Earlier rows are done first, so one step is enough. */
int64_t flatten(int64_t *parents, int64_t first, int64_t count) {
  for (int64_t row = 0; row < count; row++)
    if (parents[row] >= first) parents[row] = parents[parents[row] - first];
  return 0;
}
