/* Numbering nodes by falling degree, and turning edges into keys whose order is that of CSR.

   A key has the rank of its row, then that of the neighbour in `bits` bits, then one bit that says
   which way the edge went. */

#include "tiga/graphs/sweeping/page.h"

enum { AHEAD = 32 }; /* edges by which a rank is fetched before it is read */
enum { PRECISION = 4, CLASSES = (33 - PRECISION) << PRECISION };

static inline void add_to(uint32_t *degree, int64_t count) {
  *degree = *degree + count < UINT32_MAX ? *degree + count : UINT32_MAX;
}

int64_t count_ends(const page_t *page, uint32_t *degrees) {
  for (int64_t row = page->first_row; row < page->first_row + page->rows; row++) {
    edges_t edges = edges_of(page, 0, row);
    add_to(&degrees[row], edges.count);
    for (int64_t at = 0; at < edges.count; at++) add_to(&degrees[edges.columns[at]], 1);
  }
  return 0;
}

/* Degrees of one class are within a sixteenth of each other. Class 0 has the highest. */
static inline int class_of(uint32_t degree) {
  int dropped = degree >> PRECISION ? 31 - PRECISION - __builtin_clz(degree) : 0;
  return CLASSES - 1 - ((dropped << PRECISION) + (degree >> dropped));
}

/* The two passes of a counting sort by class. The second replaces each degree with a rank. */
int64_t count_classes(const uint32_t *degrees, int64_t nodes, int64_t *sizes) {
  for (int64_t node = 0; node < nodes; node++) sizes[class_of(degrees[node])]++;
  return 0;
}

int64_t assign_ranks(uint32_t *degrees, int64_t nodes, int64_t *next_ranks) {
  for (int64_t node = 0; node < nodes; node++)
    degrees[node] = next_ranks[class_of(degrees[node])]++;
  return 0;
}

/* An edge goes to the row of its later end, or with `both_ways` to the rows of both. Its reverse
   is not made where the graph is `symmetric`, and so lists it anyway. Returns the number of keys,
   and needs room for one more. */
int64_t make_keys(const page_t *page, const uint32_t *ranks, int64_t bits, int64_t both_ways,
                  int64_t symmetric, int64_t *keys) {
  const int32_t *end = end_of_columns(page, 0);
  int64_t count = 0;
  for (int64_t row = page->first_row; row < page->first_row + page->rows; row++) {
    edges_t edges = edges_of(page, 0, row);
    for (int64_t at = 0, own = ranks[row]; at < edges.count; at++) {
      if (end - &edges.columns[at] > AHEAD) __builtin_prefetch(&ranks[edges.columns[at + AHEAD]]);
      int64_t other = ranks[edges.columns[at]], is_link = own != other;
      keys[count] = (own << bits | other) << 1;
      count += is_link & (both_ways | (own > other));
      keys[count] = (other << bits | own) << 1 | 1;
      count += is_link & (both_ways | (other > own)) & !symmetric;
    }
  }
  return count;
}

/* The pair whose keys are being read: they may go on in the next call. -1 is no key. */
typedef struct {
  int64_t last_key, is_mutual;
} pending_t;

/* Gives one entry for each pair that has ended, with its row in place of the sorted keys. */
int64_t merge_keys(int64_t *keys, int64_t count, int64_t bits, int64_t both_ways, int64_t symmetric,
                   pending_t *pending, uint32_t *entries) {
  int64_t merged = 0, last = pending->last_key, mutual = pending->is_mutual;
  for (int64_t at = 0; at < count; at++) {
    int64_t key = keys[at], neighbour = last >> 1 & ((INT64_C(1) << bits) - 1);
    int64_t has_ended = key >> 1 != last >> 1;
    keys[merged] = last >> 1 >> bits;
    entries[merged] = both_ways ? neighbour : neighbour << 1 | mutual | symmetric;
    merged += has_ended & (last >= 0);
    mutual = !has_ended & (mutual | (key != last));
    last = key;
  }
  *pending = (pending_t){last, mutual};
  return merged;
}

int64_t count_neighbours(const int64_t *rows, const uint32_t *entries, int64_t count,
                         int64_t both_ways, int32_t *degrees) {
  for (int64_t at = 0; at < count; at++) {
    degrees[both_ways ? entries[at] : entries[at] >> 1]++;
    if (!both_ways) degrees[rows[at]]++;
  }
  return 0;
}
