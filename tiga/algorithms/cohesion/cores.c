/* Peeling. At level k, a node with k neighbours left joins the queue. Removing it takes one from
   each neighbour that has more than k, which may then join too. So a degree ends as a core number,
   whatever the order of the removals. */

#include "tiga/paging/caching/cursor.h"

enum { AHEAD = 4 };       /* nodes by which a row is fetched before it is read */
enum { ROW_STEPS = 1024 }; /* finding a row may take as long as that many edges */

typedef struct {
  int32_t *degrees, *queue;
  int64_t nodes, level;
  int64_t head, tail; /* the nodes between them in the queue have yet to be removed */
} peeling_t;

/* Queues the nodes from `begin` to `end` that have `level` neighbours, and returns the least
   degree above that. `left` has a bit for each node, which is cleared when it is seen to be gone. */
int64_t begin_level(peeling_t *peeling, uint64_t *left, int64_t begin, int64_t end) {
  int64_t level = peeling->level, tail = peeling->tail, least = INT32_MAX;
  for (int64_t word = begin / 64; word * 64 < end; word++) {
    uint64_t above = 0, at_level = 0;
    for (uint64_t bits = left[word]; bits; bits &= bits - 1) {
      int64_t degree = peeling->degrees[word * 64 + __builtin_ctzll(bits)];
      above |= bits & -bits & -(uint64_t)(degree > level);
      at_level |= bits & -bits & -(uint64_t)(degree == level);
      least = degree > level && degree < least ? degree : least;
    }
    for (left[word] = above; at_level; at_level &= at_level - 1)
      peeling->queue[tail++] = word * 64 + __builtin_ctzll(at_level);
  }
  peeling->tail = tail;
  return least;
}

static inline void lower(peeling_t *peeling, int32_t node, int32_t level, int is_shared) {
  int32_t *degree = &peeling->degrees[node];
  if (!is_shared) {
    if (--*degree == level) peeling->queue[peeling->tail++] = node;
    return;
  }
  int32_t lowered = __atomic_sub_fetch(degree, 1, __ATOMIC_RELAXED);
  if (lowered == level)
    peeling->queue[__atomic_fetch_add(&peeling->tail, 1, __ATOMIC_RELAXED)] = node;
  else if (lowered < level) /* another thread was first */
    __atomic_add_fetch(degree, 1, __ATOMIC_RELAXED);
}

/* Lowers those of up to 64 neighbours that are above the level. They are all looked up first,
   which lets the CPU overlap the loads. Returns 0 if one is no node. */
static inline int lower_all(peeling_t *peeling, const int32_t *neighbours, int64_t count,
                            int is_shared) {
  const int32_t *degrees = peeling->degrees, level = peeling->level;
  uint64_t above = 0;
  while (count--) {
    if ((uint32_t)neighbours[count] >= peeling->nodes) return 0;
    above = above * 2 + (__atomic_load_n(&degrees[neighbours[count]], __ATOMIC_RELAXED) > level);
  }
  for (; above; above &= above - 1)
    lower(peeling, neighbours[__builtin_ctzll(above)], level, is_shared);
  return 1;
}

/* Returns the number of its edges, or -1 if they could not be read. */
static inline int64_t remove_node(peeling_t *peeling, int32_t node, Cursor *offsets,
                                  Cursor *columns, int is_shared) {
  int64_t first = cursor_integer(offsets, node), end = cursor_integer(offsets, node + INT64_C(1));
  if (first < 0 || end < first) return -1;
  for (int64_t edge = first, count; edge < end; edge += count) {
    const int32_t *neighbours = cursor_at(columns, edge);
    count = (end < columns->end ? end : columns->end) - edge;
    count = count < 64 ? count : 64;
    if (!neighbours || !lower_all(peeling, neighbours, count, is_shared)) return -1;
  }
  return end - first;
}

static inline int shows(const Cursor *cursor, int64_t row) {
  return row >= cursor->begin && row < cursor->end;
}

/* A row's place is fetched first, and its edges when that has arrived. */
__attribute__((always_inline)) static inline void prefetch_rows(const int32_t *queued,
                                                                const Cursor *offsets,
                                                                const Cursor *columns) {
  const int64_t *places = (const int64_t *)offsets->data;
  int32_t far = queued[2 * AHEAD], near = queued[AHEAD];
  if (shows(offsets, far)) __builtin_prefetch(&places[far - offsets->begin]);
  if (shows(offsets, near) && shows(columns, places[near - offsets->begin])) {
    const int32_t *row = (const int32_t *)columns->data + (places[near - offsets->begin] - columns->begin);
    __builtin_prefetch(row);
    __builtin_prefetch(row + 16);
  }
}

/* Removes the nodes from `begin` to `end` in the queue, while other threads remove others. */
int64_t remove_shared(peeling_t *peeling, Cursor **cursors, int64_t begin, int64_t end) {
  for (int64_t at = begin; at < end; at++) {
    if (at + 2 * AHEAD < end) prefetch_rows(&peeling->queue[at], cursors[0], cursors[1]);
    if (remove_node(peeling, peeling->queue[at], cursors[0], cursors[1], 1) < 0) return 0;
  }
  return 1;
}

/* Removes nodes until the queue is empty or has `wide` of them, or `steps` are done. */
int64_t remove_alone(peeling_t *peeling, Cursor **cursors, int64_t wide, int64_t steps) {
  for (int64_t queued; (queued = peeling->tail - peeling->head) && queued < wide && steps > 0;) {
    const int32_t *next = &peeling->queue[peeling->head++];
    if (queued > 2 * AHEAD) prefetch_rows(next, cursors[0], cursors[1]);
    int64_t edges = remove_node(peeling, *next, cursors[0], cursors[1], 0);
    if (edges < 0) return 0;
    steps -= ROW_STEPS + edges;
  }
  return 1;
}
