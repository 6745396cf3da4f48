/* Sorts the edges of a stripe by source block, keeping their order within each block.
   An entry is `row << shift | column within the block`. Each thread takes a range of rows.
   If the rows are `sorted`, they go by their places there. */

#include <stdint.h>

enum { ROWS_AHEAD = 8, BYTES_AHEAD = 256, LINE = 64 };

/* The offsets of the row in a place. Sorted rows lie apart, so later ones are prefetched. */
static inline const int64_t *bounds_of(const int64_t *offsets, const int32_t *sorted, int64_t place,
                                       int64_t end, const void *columns, int64_t column_bytes) {
  if (!sorted) return offsets + place;
  if (place + 2 * ROWS_AHEAD < end) {
    const int64_t *soon = offsets + sorted[place + ROWS_AHEAD];
    int64_t first = soon[0] * column_bytes, last = soon[1] * column_bytes;
    __builtin_prefetch(offsets + sorted[place + 2 * ROWS_AHEAD]);
    for (int64_t skip = 0; skip < BYTES_AHEAD; skip += LINE)
      __builtin_prefetch((const char *)columns + (first + skip < last ? first + skip : last));
  }
  return offsets + sorted[place];
}

#define COUNT(name, column_t)                                                                   \
  int64_t name(const int64_t *offsets, const int32_t *sorted, int64_t begin, int64_t end,       \
               const column_t *columns, int64_t shift, int64_t *counts) {                       \
    for (int64_t row = begin, rows = sorted ? 1 : end - begin; row < end; row += rows) {        \
      const int64_t *bounds = bounds_of(offsets, sorted, row, end, columns, sizeof *columns);   \
      for (int64_t edge = bounds[0], last = bounds[rows]; edge < last; edge++)                  \
        counts[columns[edge] >> shift]++;                                                       \
    }                                                                                           \
    return 0;                                                                                   \
  }

/* Small blocks fill so many lines at once that one fetched far `ahead` would leave the cache. */
#define PLACE(name, column_t, entry_t, ahead)                                                   \
  int64_t name(const int64_t *offsets, const int32_t *sorted, int64_t begin, int64_t end,       \
               const column_t *columns, int64_t shift, int64_t *restrict next,                  \
               entry_t *restrict entries, int32_t *restrict positions) {                        \
    int64_t mask = ((int64_t)1 << shift) - 1;                                                   \
    for (int64_t row = begin; row < end; row++) {                                               \
      const int64_t *bounds = bounds_of(offsets, sorted, row, end, columns, sizeof *columns);   \
      for (int64_t edge = bounds[0], last = bounds[1]; edge < last; edge++) {                   \
        int64_t column = columns[edge], place = next[column >> shift]++;                        \
        __builtin_prefetch((char *)(entries + place) + ahead, 1);                               \
        entries[place] = (entry_t)(row << shift | (column & mask));                             \
        if (positions) positions[place] = (int32_t)edge;                                        \
      }                                                                                         \
    }                                                                                           \
    return 0;                                                                                   \
  }

COUNT(count_int32, int32_t)
COUNT(count_int64, int64_t)
PLACE(place_int32_uint32, int32_t, uint32_t, 8)
PLACE(place_int64_uint32, int64_t, uint32_t, 8)
PLACE(place_int32_int64, int32_t, int64_t, 64)
PLACE(place_int64_int64, int64_t, int64_t, 64)
