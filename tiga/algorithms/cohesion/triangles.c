/* Triangles, on a graph whose nodes are numbered by falling degree and list only earlier ones.

   A triangle u > v > w is found once: with u's neighbours marked, as a marked w in the list of v.
   The rows u come in a page, and the rows v in a block. Each corner is credited with the weight of
   the edge that faces it, which is 1, or with `directed` the number of directions that it has.
   An entry of a list is twice a node, plus one if the edge has both directions. */

#include "tiga/graphs/sweeping/page.h"

#define LOW_BITS UINT64_C(0x5555555555555555) /* of each mark in a word */
enum { BATCH = 32 }; /* marks in a word */
enum { AHEAD = 12 }; /* edges by which a list is fetched before it is read */

typedef struct {
  int64_t *counts;     /* shared by all threads */
  int64_t *hub_counts; /* the thread's own for the first nodes, which all threads meet often */
  int64_t hubs;
  uint8_t *marks; /* for each node, as many set bits as its edge with u weighs */
  uint32_t directed;
} tally_t;

static inline int64_t node_of(uint32_t entry) { return entry >> 1; }

static inline int weight_of(const tally_t *tally, uint32_t entry) {
  return 1 + (entry & tally->directed);
}

static inline void credit(const tally_t *tally, int64_t node, int64_t amount) {
  if (node < tally->hubs) tally->hub_counts[node] += amount;
  else __atomic_fetch_add(&tally->counts[node], amount, __ATOMIC_RELAXED);
}

/* The marks of up to BATCH entries, two bits each, the first lowest. Looking them all up before
   anything is stored or decided lets the CPU overlap the loads. */
static inline uint64_t marks_of(const uint8_t *marks, const uint32_t *entries, int64_t count) {
  uint64_t all = 0;
#pragma GCC unroll 4
  while (count--) all = all * 4 + marks[node_of(entries[count])];
  return all;
}

/* Credits the triangles on u's edge to v, but for u's own share, which it returns. */
static inline int64_t close_edge(const tally_t *tally, uint32_t to_v, edges_t of_v) {
  int64_t for_u = 0, for_v = 0;
  for (int64_t at = 0; at < of_v.count; at += BATCH) {
    const uint32_t *entries = (const uint32_t *)of_v.columns + at;
    uint64_t marks = of_v.count - at >= BATCH ? marks_of(tally->marks, entries, BATCH)
                                              : marks_of(tally->marks, entries, of_v.count - at);
    for_v += __builtin_popcountll(marks);
    for (marks &= LOW_BITS; marks; marks &= marks - 1) {
      uint32_t to_w = entries[__builtin_ctzll(marks) / 2];
      for_u += weight_of(tally, to_w);
      credit(tally, node_of(to_w), weight_of(tally, to_v));
    }
  }
  if (for_v) credit(tally, node_of(to_v), for_v);
  return for_u;
}

static inline int holds(const page_t *block, int64_t row) {
  return (uint64_t)(row - block->first_row) < (uint64_t)block->rows;
}

/* A list's place is fetched first, and the list when that has arrived. GCC would drop the call
   as having no effect, unless it is inlined. */
__attribute__((always_inline)) static inline void prefetch_lists(const page_t *block,
                                                                 const uint32_t *entry) {
  int64_t far = node_of(entry[2 * AHEAD]), near = node_of(entry[AHEAD]);
  if (holds(block, far)) __builtin_prefetch(&block->side[0].offsets[far - block->first_row]);
  if (holds(block, near)) {
    const int32_t *list = edges_of(block, 0, near).columns;
    __builtin_prefetch(list);
    __builtin_prefetch(list + 16);
  }
}

/* Credits the triangles whose v is in the block. A list rises, so any w is marked before its v. */
static inline void close_row(const tally_t *tally, int64_t u, edges_t of_u, const page_t *block,
                             const uint32_t *end_of_page) {
  const uint32_t *first = (const uint32_t *)of_u.columns, *end = first + of_u.count;
  while (end > first && node_of(end[-1]) >= block->first_row + block->rows) end--;
  if (end - first < 2 || node_of(end[-1]) < block->first_row) return;
  int64_t for_u = 0;
  for (const uint32_t *entry = first; entry < end; entry++) {
    if (end_of_page - entry > 2 * AHEAD) prefetch_lists(block, entry);
    if (entry > first && node_of(*entry) >= block->first_row)
      for_u += close_edge(tally, *entry, edges_of(block, 0, node_of(*entry)));
    tally->marks[node_of(*entry)] = (1 << weight_of(tally, *entry)) - 1;
  }
  for (const uint32_t *entry = first; entry < end; entry++) tally->marks[node_of(*entry)] = 0;
  if (for_u) credit(tally, u, for_u);
}

int64_t count_triangles(page_t *page, int64_t thread, const page_t *block, int64_t directed,
                        int64_t *counts, int64_t *hub_counts, int64_t hubs, uint8_t *marks,
                        int64_t nodes) {
  tally_t tally = {counts, hub_counts + thread * hubs, hubs, marks + thread * nodes, directed};
  const uint32_t *end_of_page = (const uint32_t *)end_of_columns(page, 0);
  for (span_t span; take_rows(page, &span);)
    for (int64_t u = span.begin; u < span.end; u++)
      close_row(&tally, u, edges_of(page, 0, u), block, end_of_page);
  return 0;
}
