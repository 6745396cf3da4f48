/* Peeling. At level k, a node with k neighbours left joins the queue. Removing it takes one from
   each neighbour that has more than k, which may then join too. So a degree ends as a core number,
   whatever the order of the removals. */

#include <string.h>

#include "tiga/paging/traversal/edges.h"

enum { GROUP = 64 };                       /* nodes whose degrees are searched together */
enum { BATCH = 2048 };                     /* neighbours that are lowered together */
enum { ROWS_AHEAD = 4, NODES_AHEAD = 32 }; /* how early each is prefetched */
enum { ROW_STEPS = 1024 };                 /* finding a row may take as long as that many edges */

typedef struct {
  int32_t *degrees, *queue;
  int64_t nodes, level;
  int64_t head, tail; /* the nodes between them in the queue have yet to be removed */
} peeling_t;

/* The neighbours of several removed nodes: one long loop hides cache misses that many short ones
   would wait for. */
typedef struct {
  int64_t count;
  uint32_t nodes[BATCH];
} batch_t;

static inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

/* The least by which a degree is above `level`. Those below it wrap round, past INT32_MAX. */
static inline uint32_t least_excess(const int32_t *degrees, int64_t count, int32_t level) {
  uint32_t least = UINT32_MAX;
  for (int64_t at = 0; at < count; at++) {
    uint32_t excess = degrees[at] - level;
    least = excess < least ? excess : least;
  }
  return least;
}

/* Queues the nodes from `begin` to `end` that have `level` neighbours, and returns the least degree
   that is left among them. `is_gone` marks the groups that have no node left. */
int64_t begin_level(peeling_t *peeling, uint8_t *is_gone, int64_t begin, int64_t end) {
  int64_t level = peeling->level, least = INT32_MAX;
  for (int64_t first = begin; first < end; first += GROUP) {
    if (is_gone[first / GROUP]) continue;
    const int32_t *degrees = peeling->degrees + first;
    int64_t count = lesser(GROUP, end - first), excess = least_excess(degrees, count, level);
    is_gone[first / GROUP] = excess > INT32_MAX;
    least = lesser(least, level + excess);
    if (excess) continue;
    uint64_t found = 0;
    for (int64_t at = 0; at < count; at++) found |= (uint64_t)(degrees[at] == level) << at;
    for (; found; found &= found - 1)
      peeling->queue[peeling->tail++] = first + __builtin_ctzll(found);
  }
  return least;
}

/* Each takes one from a degree that is above the level, and says whether that made it the level. */
static inline int lower_alone(int32_t *degree, int32_t level) {
  int32_t before = *degree;
  *degree = before - (before > level);
  return before == level + 1;
}

static inline int lower_shared(int32_t *degree, int32_t level) {
  if (__atomic_load_n(degree, __ATOMIC_RELAXED) <= level) return 0;
  int32_t after = __atomic_sub_fetch(degree, 1, __ATOMIC_RELAXED);
  if (after < level) __atomic_add_fetch(degree, 1, __ATOMIC_RELAXED); /* another was first */
  return after == level;
}

/* Empties the batch. Returns 0 if it has something that is no node. */
static int lower_all(peeling_t *peeling, batch_t *batch, int is_shared) {
  int32_t level = peeling->level, *degrees = peeling->degrees;
  uint32_t *nodes = batch->nodes, highest = 0;
  int64_t count = batch->count, found = 0;
  for (int64_t at = 0; at < count; at++) highest = nodes[at] > highest ? nodes[at] : highest;
  if (highest >= peeling->nodes) return 0;
  for (int64_t at = 0; at < count; at++) {
    if (at + NODES_AHEAD < count) __builtin_prefetch(&degrees[nodes[at + NODES_AHEAD]]);
    int32_t *degree = &degrees[nodes[at]];
    if (is_shared ? lower_shared(degree, level) : lower_alone(degree, level))
      nodes[found++] = nodes[at];
  }
  int64_t tail = __atomic_fetch_add(&peeling->tail, found, __ATOMIC_RELAXED);
  memcpy(peeling->queue + tail, nodes, found * sizeof *nodes);
  batch->count = 0;
  return 1;
}

static inline int shows(const Cursor *cursor, int64_t row) {
  return row >= cursor->begin && row < cursor->end;
}

/* A row's place is fetched first, and its edges when that has arrived. */
PREFETCHER void prefetch_rows(const int32_t *queued, Cursor *offsets, Cursor *columns) {
  int32_t far = queued[2 * ROWS_AHEAD], near = queued[ROWS_AHEAD];
  prefetch_row(offsets, far);
  if (shows(offsets, near) && shows(columns, cursor_integer(offsets, near))) {
    const int32_t *row = cursor_at(columns, cursor_integer(offsets, near));
    __builtin_prefetch(row);
    __builtin_prefetch(row + 16);
  }
}

/* Removes the nodes from `begin` to `end` in the queue; if `is_shared`, while other threads remove
   others. Returns the number of their edges, or UNREADABLE. */
int64_t remove_nodes(peeling_t *peeling, const Edges *rows, int64_t begin, int64_t end,
                     int64_t is_shared) {
  Cursor *offsets = rows->offsets, *columns = rows->columns;
  const int32_t *queue = peeling->queue;
  int64_t edges = 0;
  batch_t batch;
  batch.count = 0;
  for (int64_t at = begin; at < end; at++) {
    if (at + 2 * ROWS_AHEAD < end) prefetch_rows(&queue[at], offsets, columns);
    int64_t edge = cursor_integer(offsets, queue[at]);
    int64_t last = cursor_integer(offsets, queue[at] + 1);
    if (edge < 0 || last < edge) return UNREADABLE;
    for (edges += last - edge; edge < last;) {
      const int32_t *neighbours = cursor_at(columns, edge);
      if (!neighbours) return UNREADABLE;
      int64_t count = lesser(lesser(last, columns->end) - edge, BATCH - batch.count);
      memcpy(batch.nodes + batch.count, neighbours, count * sizeof *neighbours);
      edge += count;
      if ((batch.count += count) == BATCH && !lower_all(peeling, &batch, is_shared))
        return UNREADABLE;
    }
  }
  return lower_all(peeling, &batch, is_shared) ? edges : UNREADABLE;
}

/* Removes nodes until the queue is empty or has `wide` of them, or `steps` are done. */
int64_t remove_few(peeling_t *peeling, const Edges *rows, int64_t wide, int64_t steps) {
  for (int64_t queued; (queued = peeling->tail - peeling->head) && queued < wide && steps > 0;) {
    peeling->head += queued;
    int64_t edges = remove_nodes(peeling, rows, peeling->head - queued, peeling->head, 0);
    if (edges < 0) return edges;
    steps -= queued * ROW_STEPS + edges;
  }
  return 0;
}
