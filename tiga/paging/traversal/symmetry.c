/* Whether each edge has a reverse with the same fields, in one sweep and without sorting.
   An edge adds a hash of its two ends and its fields if it leads up, and subtracts it if it leads
   down. The sum is 0 for a symmetric graph, and for another by a chance of about 2^-64. */

#include "tiga/paging/traversal/edges.h"

#include <string.h>

static inline uint64_t mixed(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
  z = (z ^ z >> 27) * 0x94d049bb133111ebu;
  return z ^ z >> 31;
}

static inline uint64_t with_bytes(uint64_t hash, const char *bytes, int64_t count) {
  uint32_t part;
  for (; count >= 4; count -= 4, bytes += 4) memcpy(&part, bytes, 4), hash = mixed(hash + part);
  for (; count; count--) hash = mixed(hash + (uint8_t)*bytes++);
  return hash;
}

/* Adds the edges of the rows from `begin` to `end` to `sum`. They have `width` fields. */
int64_t add_edges(const Edges *edges, int64_t width, uint64_t nodes, uint64_t begin, uint64_t end,
                  uint64_t salt, uint64_t *sum) {
  const void *fields[width + 1];
  uint64_t balance = 0;
  Range range;
  for (uint64_t row = begin; row < end; row++) {
    if (!range_of(edges, row, &range)) return UNREADABLE;
    for (Run run; range.first < range.last; range.first += run.count) {
      if (!(run = next_run(edges, range, width, fields)).count) return UNREADABLE;
      for (int64_t edge = 0; edge < run.count; edge++) {
        uint64_t other = column_of(run, edge), low = other < row ? other : row;
        if (other >= nodes) return UNREADABLE;
        uint64_t hash = mixed(mixed(low + salt) + (row + other - low));
        for (int i = 0; i < width; i++) {
          int64_t size = edges->fields[i]->row_bytes;
          hash = with_bytes(hash, (const char *)fields[i] + edge * size, size);
        }
        balance += hash * ((row < other) - (row > other));
      }
    }
  }
  *sum += balance;
  return 0;
}
