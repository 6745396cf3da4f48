/* Choosing the next frontier from the waiting rows: all of them, unless the order is best first.

   Best first is delta-stepping, whose next bucket is as wide as it must be to hold a given part of
   the waiting rows. So no scale of values is special, and no bucket is empty. Some graphs still
   make buckets send from the same rows again and again, and then Dijkstra's order takes over. */

#define BUCKET_SAMPLES 4 /* on average, of the values that fall in the bucket */
#define MOST_PARTS 64
#define LOOKS_PER_EDGE 16 /* looking at that many waiting rows takes as long as to push an edge */

/* Narrow buckets send less twice. But each looks at all waiting rows, and may sweep the files,
   which is worth it only for the many edges of hubs. */
static i64 bucket_parts(const Search *s) {
  int is_among_hubs = s->degree > 4 * s->edges / s->nodes;
  if (s->waiting.count >= s->sweep_rows && !is_among_hubs) return 1;
  return minimum_i64(maximum_i64(s->degree, 2), MOST_PARTS);
}

/* The worst value of the next bucket. */
static value_t end_of_bucket(const Search *s) {
  i64 parts = bucket_parts(s), samples = minimum_i64(s->waiting.count, BUCKET_SAMPLES * parts);
  i64 wanted = (samples + parts - 1) / parts, kept = 0, rows[BUCKET_SAMPLES * MOST_PARTS];
  value_t best[BUCKET_SAMPLES + 1];
  sample(&s->waiting, rows, samples);
  for (i64 i = 0; i < samples; i++) {
    value_t value = s->values[rows[i]];
    i64 at = kept;
    for (; at && is_better(value, best[at - 1]); at--) best[at] = best[at - 1];
    best[at] = value;
    kept += kept < wanted;
  }
  return best[wanted - 1];
}

/* Whether a waiting row joins the frontier. `mark` ends the bucket, or is a level's message. */
INLINE int joins(Search *s, i64 row, const value_t *mark) {
  if (ORDER == BEST_FIRST) return !mark || !is_better(*mark, s->values[row]);
  if (mark && !improve(&s->values[row], *mark, 0)) return 0;
  if (ORDER == ROUNDS) s->sent[row] = s->values[row];
  else s->visited[row >> 6] |= bit_of(row);
  return 1;
}

static void admit_from_list(Search *s, const value_t *mark) {
  i64 *waiting = s->waiting.list, *frontier = s->frontier.list, joined = 0, left = 0;
  for (i64 i = 0, count = s->waiting.count; i < count; i++) {
    if (is_level(s) && i + ROWS_AHEAD < count)
      __builtin_prefetch(&s->values[waiting[i + ROWS_AHEAD]]);
    i64 row = waiting[i], is_in = joins(s, row, mark);
    frontier[joined] = row, joined += is_in;
    if (ORDER == BEST_FIRST) waiting[left] = row, left += !is_in;
    else s->waiting.bits[row >> 6] = 0;
  }
  for (i64 i = 0; ORDER == BEST_FIRST && i < joined; i++)
    s->waiting.bits[frontier[i] >> 6] &= ~bit_of(frontier[i]);
  s->frontier.count = joined, s->waiting.count = left;
}

static void admit_from_bitmap(Search *s, const value_t *mark) {
  for (i64 at = 0; at < s->waiting.words; at++) {
    u64 waiting = s->waiting.bits[at], joined = 0;
    for (u64 word = waiting; word; word &= word - 1)
      joined |= (u64)joins(s, at * 64 + __builtin_ctzll(word), mark) << __builtin_ctzll(word);
    s->frontier.bits[at] = joined;
    s->waiting.bits[at] = ORDER == BEST_FIRST ? waiting & ~joined : 0;
  }
  list_anew(&s->frontier), list_anew(&s->waiting);
}

/* Dijkstra's queue is a tournament, whose leaves are the best row of each word, or -1. */
INLINE i64 winner(const Search *s, i64 a, i64 b) {
  return a < 0 || (b >= 0 && is_better(s->values[b], s->values[a])) ? b : a;
}

static void replay(Search *s, i64 word, i64 row) {
  i64 *tree = s->tournament, at = s->waiting.words + word;
  for (tree[at] = row; (at /= 2);) tree[at] = winner(s, tree[2 * at], tree[2 * at + 1]);
}

static void admit_the_best(Search *s) {
  Walk walk = walk_over(&s->waiting);
  for (i64 row; (row = next_row(&walk)) >= 0;) {
    s->waiting.bits[row >> 6] = 0;
    s->queued[row >> 6] |= bit_of(row);
    replay(s, row >> 6, winner(s, s->tournament[s->waiting.words + (row >> 6)], row));
  }
  i64 best = s->tournament[1], next = -1;
  s->waiting.count = 0, s->frontier.count = best >= 0, s->frontier.list[0] = best;
  if (best < 0) return;
  for (u64 word = s->queued[best >> 6] &= ~bit_of(best); word; word &= word - 1)
    next = winner(s, next, best / 64 * 64 + __builtin_ctzll(word));
  replay(s, best >> 6, next);
}

/* Returns 0, or a fault. A pull reads all edges whatever the frontier, so it has no buckets. */
static i64 choose_frontier(Search *s, char *scratch, int can_push) {
  value_t value, *mark = 0;
  if (ORDER == BEST_FIRST && s->patience < 0) return admit_the_best(s), 0;
  if (ORDER == BEST_FIRST && can_push && s->waiting.count > 1) {
    value = end_of_bucket(s), mark = &value;
    s->patience -= s->waiting.count / LOOKS_PER_EDGE;
  } else if (is_level(s) && s->frontier.count && s->waiting.count) {
    Walk last_level = walk_over(&s->frontier);
    value = message(s->values[next_row(&last_level)], 0, 0, 0, 0, s->inputs, scratch);
    mark = &value;
    if (value != value) return NOT_A_NUMBER;
  }
  if (is_listed(&s->waiting)) admit_from_list(s, mark);
  else admit_from_bitmap(s, mark);
  return 0;
}
