/* Sorts the edges of a stripe by source block. Within a block they keep their order. */

#include <stdint.h>

#define BUCKET_EDGES(name, column_t)                                                          \
  int64_t name(const int64_t *offsets, int64_t rows, const column_t *columns, int64_t shift,  \
               int64_t *ends, int64_t blocks, int32_t *edge_rows, int32_t *local_columns,     \
               int32_t *positions) {                                                          \
    for (int64_t block = 0; block < blocks; block++) ends[block] = 0;                         \
    for (int64_t edge = 0; edge < offsets[rows]; edge++) ends[columns[edge] >> shift]++;      \
    for (int64_t block = 0, start = 0; block < blocks; block++) {                             \
      int64_t count = ends[block];                                                            \
      ends[block] = start;                                                                    \
      start += count;                                                                         \
    }                                                                                         \
    for (int64_t row = 0; row < rows; row++)                                                  \
      for (int64_t edge = offsets[row]; edge < offsets[row + 1]; edge++) {                    \
        int64_t column = columns[edge], place = ends[column >> shift]++;                      \
        edge_rows[place] = (int32_t)row;                                                      \
        local_columns[place] = (int32_t)(column & (((int64_t)1 << shift) - 1));               \
        if (positions) positions[place] = (int32_t)edge;                                      \
      }                                                                                       \
    return 0;                                                                                 \
  }

BUCKET_EDGES(bucket_int32, int32_t)
BUCKET_EDGES(bucket_int64, int64_t)
