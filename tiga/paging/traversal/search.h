/* The state of a traversal. Generated code comes before it, with the kernels' prelude, `value_t`,
   `message`, and the constants ORDER, IS_MAXIMUM, FIELDS (those of edges) and SENDS_ALIKE (a
   message depends on nothing but its sender's value). */

enum { ROUNDS, BREADTH_FIRST, BEST_FIRST };
enum { NOT_A_NUMBER = -2, FINISHED = 0, PAUSED, LARGE_ROUND }; /* and UNREADABLE */

/* `_Search` in frontier_pass.py has the same fields. Work is counted in edges and rows. */
typedef struct {
  i64 nodes, edges;
  const void *const *inputs; /* of `message` */
  value_t *values;
  value_t *sent; /* the values themselves or, in ROUNDS, those that the round began with */

  RowSet frontier; /* a listed one has its bits only in a large round */
  RowSet waiting;  /* the rows that have changed since they last sent */
  i64 copies;      /* of its bitmap, end to end: threads that wrote to one would slow each other */
  u64 *visited;    /* breadth first: the rows that have been in a frontier */
  u64 *queued;     /* best first, once it has lost patience: the rows in the tournament */
  i64 *tournament;

  /* Limits that Python sets. */
  i64 rounds_left;
  i64 small_round; /* the most work of one */
  i64 next_review; /* past that many `rows_read`, Python may want to load the edges whole */
  i64 sweep_rows;  /* so many rows have edges in most blocks of files that do not fit in RAM */
  i64 patience;    /* the work that is left before best first takes one row at a time */

  i64 is_level; /* breadth first, all messages of a round are equal */
  i64 is_large, was_pulled;
  i64 frontier_edges, open_edges; /* estimates of what a push, and a pull, would read */
  i64 degree;                     /* the mean of the last frontier */
  i64 rows_read;
  i64 taken; /* how far the threads of a large round have come */
} Search;

INLINE int is_better(value_t a, value_t b) { return IS_MAXIMUM ? a > b : a < b; }

INLINE int is_level(const Search *s) {
  return ORDER == BREADTH_FIRST && SENDS_ALIKE && s->is_level;
}

INLINE value_t load(const value_t *place) {
  value_t value;
  __atomic_load(place, &value, __ATOMIC_RELAXED);
  return value;
}

/* Returns whether `value` was better. */
INLINE int improve(value_t *place, value_t value, int is_shared) {
  for (value_t old = load(place); is_better(value, old);) {
    if (!is_shared) return *place = value, 1;
    if (__atomic_compare_exchange(place, &old, &value, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      return 1;
  }
  return 0;
}
