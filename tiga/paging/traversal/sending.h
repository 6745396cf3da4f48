/* Sending one round's messages: by a push along the frontier's out-edges, or by a pull along the
   in-edges of every row that may change. In a level round they only find the rows that are reached,
   so a push touches nothing but bitmaps, and a pull leaves a row at its first sender. */

#define BATCH 512 /* rows */

/* Memory is slow to answer. So a push asks for a row's offsets, then its edges, then their targets'
   values, each some way before it needs them. */
#define ROWS_AHEAD 16
#define VALUES_AHEAD 4 /* rows */
#define EDGES_AHEAD 24

typedef struct {
  i64 count, rows[BATCH];
  Range ranges[BATCH];
} Batch;

INLINE void prefetch_value(const value_t *values, Run run, i64 edge) {
  PREFETCH(values, column_of(run, edge) * sizeof(value_t), TO_L1);
}

/* Also reads the range of a later row. Returns whether it could. */
INLINE int look_ahead(const Search *s, const Edges *out, Batch *batch, i64 at) {
  i64 near = at + VALUES_AHEAD, middle = at + ROWS_AHEAD, far = middle + ROWS_AHEAD;
  if (far < batch->count) prefetch_row(out->offsets, batch->rows[far] + 1);
  if (middle < batch->count) {
    if (!range_of(out, batch->rows[middle], &batch->ranges[middle])) return 0;
    prefetch_edges(out->columns, batch->ranges[middle]);
    for (int i = 0; i < FIELDS; i++) prefetch_edges(out->fields[i], batch->ranges[middle]);
  }
  if (!is_level(s) && at >= 0 && near < batch->count) {
    Run run = run_at_hand(out, batch->ranges[near], EDGES_AHEAD);
    for (i64 edge = 0; edge < run.count; edge++) prefetch_value(s->values, run, edge);
  }
  return 1;
}

/* Adds the targets that change to `found`. Returns 0, or a fault. */
INLINE i64 push_row(const Search *s, const Edges *out, char *scratch, i64 row, Range range,
                    RowSet *found, int is_shared, int level) {
  const value_t value = level ? 0 : load(&s->sent[row]);
  const void *fields[FIELDS + 1];
  for (Run run; range.first < range.last; range.first += run.count) {
    if (!(run = next_run(out, range, FIELDS, fields)).count) return UNREADABLE;
    for (i64 edge = 0; edge < run.count; edge++) {
      u64 target = column_of(run, edge);
      if (__builtin_expect(target >= (u64)s->nodes, 0)) return UNREADABLE;
      if (!level && edge + EDGES_AHEAD < run.count)
        prefetch_value(s->values, run, edge + EDGES_AHEAD);
      if (ORDER == BREADTH_FIRST && has(s->visited, target)) continue;
      if (!level) {
        value_t offer = message(value, row, target, edge, fields, s->inputs, scratch);
        if (offer != offer) return NOT_A_NUMBER;
        if (!improve(&s->values[target], offer, is_shared)) continue;
      }
      insert(found, target, is_shared);
    }
  }
  return 0;
}

/* Returns the work of the rows of `walk`, or a fault. It gives up where that passes `most`. */
INLINE i64 push_rows(const Search *search, const Edges *out, char *scratch, Walk walk,
                     RowSet *found, i64 most, int is_shared) {
  const Search s = *search; /* the compiler then knows that no store changes it */
  Batch batch;
  i64 work = 0;
  while ((batch.count = next_rows(&walk, batch.rows, BATCH))) {
    for (i64 at = -ROWS_AHEAD; at < batch.count; at++) {
      if (!look_ahead(&s, out, &batch, at)) return UNREADABLE;
      if (at < 0) continue;
      Range range = batch.ranges[at];
      if ((work += 1 + minimum_i64(range.last - range.first, s.edges)) > most) return work;
      i64 row = batch.rows[at]; /* two calls, so that the compiler makes a loop for each */
      i64 fault = is_level(&s) ? push_row(&s, out, scratch, row, range, found, is_shared, 1)
                               : push_row(&s, out, scratch, row, range, found, is_shared, 0);
      if (fault) return fault;
    }
  }
  return work;
}

/* Returns whether the row changes, or a fault. */
INLINE i64 pull_row(const Search *s, const Edges *in, char *scratch, i64 row, Range range) {
  const u64 nodes = s->nodes, *frontier = s->frontier.bits;
  const int level = is_level(s), is_dense = !level && s->frontier.count > s->nodes / 8;
  const void *fields[FIELDS + 1];
  value_t old = level ? 0 : s->values[row], best = old;
  for (Run run; range.first < range.last; range.first += run.count) {
    if (!(run = next_run(in, range, FIELDS, fields)).count) return UNREADABLE;
    for (i64 edge = 0; edge < run.count; edge++) {
      u64 source = column_of(run, edge);
      if (source >= nodes) return UNREADABLE;
      if (is_dense && range.first + edge + EDGES_AHEAD < in->columns->end)
        prefetch_value(s->sent, run, edge + EDGES_AHEAD);
      if (!has(frontier, source)) continue;
      if (level) return 1;
      value_t value = load(&s->sent[source]);
      value_t offer = message(value, source, row, edge, fields, s->inputs, scratch);
      if (offer != offer) return NOT_A_NUMBER;
      best = is_better(offer, best) ? offer : best;
    }
  }
  if (!is_better(best, old)) return 0;
  __atomic_store(&s->values[row], &best, __ATOMIC_RELAXED);
  return 1;
}

/* The rows of one word of the bitmaps. Returns the edges of those that stay open, or a fault. */
INLINE i64 pull_word(const Search *s, const Edges *in, char *scratch, i64 at) {
  u64 open = ORDER == BREADTH_FIRST ? ~s->visited[at] : ~(u64)0, changed = 0;
  i64 open_edges = 0;
  for (Range range; open; open &= open - 1) {
    i64 row = at * 64 + __builtin_ctzll(open);
    if (row >= s->nodes) break;
    if (!range_of(in, row, &range) || range.last > s->edges) return UNREADABLE;
    i64 changes = pull_row(s, in, scratch, row, range);
    if (changes < 0) return changes;
    changed |= (u64)changes << (row & 63);
    open_edges += ORDER == BREADTH_FIRST && changes ? 0 : range.last - range.first;
  }
  s->waiting.bits[at] |= changed;
  return open_edges;
}
