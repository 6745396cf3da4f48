/* Sorts the edges of a stripe by source block, keeping their order within each block.
   An entry is `row << shift | column within the block`. Each thread takes a range of rows. */

#include <stdint.h>

#define COUNT(name, column_t)                                                                   \
  int64_t name(const int64_t *offsets, int64_t begin, int64_t end, const column_t *columns,     \
               int64_t shift, int64_t *counts) {                                                \
    for (int64_t edge = offsets[begin], last = offsets[end]; edge < last; edge++)               \
      counts[columns[edge] >> shift]++;                                                         \
    return 0;                                                                                   \
  }

#define PLACE(name, column_t, entry_t)                                                          \
  int64_t name(const int64_t *offsets, int64_t begin, int64_t end, const column_t *columns,     \
               int64_t shift, int64_t *restrict next, entry_t *restrict entries,                \
               int32_t *restrict positions) {                                                   \
    int64_t mask = ((int64_t)1 << shift) - 1;                                                   \
    for (int64_t row = begin; row < end; row++)                                                 \
      for (int64_t edge = offsets[row], last = offsets[row + 1]; edge < last; edge++) {         \
        int64_t column = columns[edge], place = next[column >> shift]++;                        \
        __builtin_prefetch((char *)(entries + place) + 64, 1);                                  \
        entries[place] = (entry_t)(row << shift | (column & mask));                             \
        if (positions) positions[place] = (int32_t)edge;                                        \
      }                                                                                         \
    return 0;                                                                                   \
  }

COUNT(count_int32, int32_t)
COUNT(count_int64, int64_t)
PLACE(place_int32_uint32, int32_t, uint32_t)
PLACE(place_int64_uint32, int64_t, uint32_t)
PLACE(place_int32_int64, int32_t, int64_t)
PLACE(place_int64_int64, int64_t, int64_t)
