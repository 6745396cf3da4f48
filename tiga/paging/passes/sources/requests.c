/* The two walks over the columns of a page that the shuffle makes; see shuffle.py.

   Both skip a source that the page has named before, and must agree on which those are. They look
   it up in `seen`, a direct-mapped table that the caller fills with -1 for each page. It forgets a
   source whose slot another one takes, which only costs a second copy of that row.

   The caller has checked that each column names a source. */

#include <stdint.h>

typedef struct {
  int64_t source, number;
} Seen;

/* Nearby sources get different slots, and so do most that lie a power of two apart. */
static inline Seen *slot_of(Seen *seen, int64_t bits, int64_t source) {
  return seen + ((source + (source >> bits) * 40503) & (((int64_t)1 << bits) - 1));
}

static inline int64_t column_at(const void *columns, int64_t is_wide, int64_t edge) {
  return is_wide ? ((const int64_t *)columns)[edge] : ((const int32_t *)columns)[edge];
}

/* Adds each new source, as a row of its block, to that block's list: `capacity` requests, and a
   link that is the caller's. Stops after an edge that fills a list, and returns the next edge. */
int64_t request(const void *columns, int64_t is_wide, int64_t edge, int64_t edges,
                Seen *restrict seen, int64_t bits, int64_t block_rows, int32_t *restrict lists,
                int64_t capacity, int64_t *restrict lengths) {
  while (edge < edges) {
    int64_t source = column_at(columns, is_wide, edge++);
    Seen *slot = slot_of(seen, bits, source);
    if (slot->source == source) continue;
    slot->source = source;
    int64_t block = source / block_rows;
    lists[block * (capacity + 1) + lengths[block]] = (int32_t)(source - block * block_rows);
    if (++lengths[block] == capacity) break;
  }
  return edge;
}

/* Gives each edge the place of its source among the page's rows, which lie block after block.
   `next` has the place where each block's rows start, and afterwards where they end.
   `numbers` has the type of `columns`. */
int64_t renumber(const void *columns, int64_t is_wide, int64_t edges, Seen *restrict seen,
                 int64_t bits, int64_t block_rows, int64_t *restrict next,
                 void *restrict numbers) {
  for (int64_t edge = 0; edge < edges; edge++) {
    int64_t source = column_at(columns, is_wide, edge);
    Seen *slot = slot_of(seen, bits, source);
    if (slot->source != source) *slot = (Seen){source, next[source / block_rows]++};
    if (is_wide) ((int64_t *)numbers)[edge] = slot->number;
    else ((int32_t *)numbers)[edge] = (int32_t)slot->number;
  }
  return 0;
}
