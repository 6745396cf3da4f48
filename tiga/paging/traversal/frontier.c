/* The rounds of a traversal. In each, the rows of the frontier send a message along their
   out-edges. A row keeps one that is better than its value, and then waits to join a frontier.

   A round pushes along the frontier's out-edges, or pulls along the in-edges of all rows. Small
   rounds follow each other in `advance`, on one thread. For a large one it returns, and Python
   calls `push` or `pull` on every thread.

   Generated code comes before this file. It has the kernels' prelude, `value_t`, `message`, and
   the constants ORDER, IS_MAXIMUM, FIELDS (those of edges) and SENDS_ALIKE (a message depends
   on nothing but its sender's value). */

#include "tiga/paging/traversal/edges.h"
#include "tiga/paging/traversal/row_set.h"

enum { ROUNDS, BREADTH_FIRST, BEST_FIRST };
enum { NOT_A_NUMBER = -2, FINISHED = 0, PAUSED, LARGE_ROUND };

#define QUOTA (1 << 22) /* edges and rows, after which a call returns for Ctrl-C and progress */
#define BATCH 64        /* rows whose edges are fetched from memory side by side */
#define DEGREE_SAMPLES 128
#define VALUE_SAMPLES 32

/* `_Search` in frontier_pass.py has the same fields. */
typedef struct {
  i64 nodes, edges;
  const void *const *inputs;
  value_t *values;
  value_t *sent;  /* the values that a round starts with, where they may change in it */
  RowSet waiting;
  RowSet frontier; /* a listed one has its bits only in a large round */
  u64 *visited;    /* breadth first: the rows that have been in a frontier */
  u64 *queued;     /* best first, once it has lost patience: the rows in `tournament` */
  i64 *tournament;
  i64 rounds_left;
  i64 small_round;   /* the most edges of one */
  i64 lazy_rows;     /* how many more may be pushed before Python wants to load the edges */
  i64 patience;      /* the work after which best first takes one row at a time */
  i64 whole_buckets; /* from this many waiting rows on, best first takes them all */
  i64 frontier_edges, open_edges; /* estimates: those that a push, and a pull, would read */
  i64 taken;                      /* how far the threads of a large round have come */
  i64 is_large, is_level;         /* level: all messages of a round are equal */
} Search;

INLINE int is_better(value_t a, value_t b) { return IS_MAXIMUM ? a > b : a < b; }
INLINE int is_level(const Search *s) { return ORDER == BREADTH_FIRST && SENDS_ALIKE && s->is_level; }
INLINE int is_closed(const Search *s, i64 row) { return ORDER == BREADTH_FIRST && has(s->visited, row); }

INLINE value_t load(const value_t *place) {
  value_t value;
  __atomic_load(place, &value, __ATOMIC_RELAXED);
  return value;
}

INLINE int improve(value_t *place, value_t value, int is_shared) {
  for (value_t old = load(place); is_better(value, old);) {
    if (!is_shared) return *place = value, 1;
    if (__atomic_compare_exchange(place, &old, &value, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return 1;
  }
  return 0;
}

/* Pushing and pulling. In a level round they only find the rows that are reached. */

INLINE i64 push_row(Search *s, const Edges *out, char *scratch, i64 row, Range range, int is_shared) {
  const u64 nodes = s->nodes;
  const int level = is_level(s);
  value_t *values = s->values, value = level ? 0 : load(&s->sent[row]);
  const void *fields[FIELDS + 1];
  for (Run run; range.first < range.last; range.first += run.count) {
    if (!(run = next_run(out, range, FIELDS, fields)).count) return UNREADABLE;
    for (i64 edge = 0; edge < run.count; edge++) {
      u64 target = column_of(run, edge);
      if (target >= nodes) return UNREADABLE;
      if (is_closed(s, target)) continue;
      if (!level) {
        value_t offer = message(value, row, target, edge, fields, s->inputs, scratch);
        if (offer != offer) return NOT_A_NUMBER;
        if (!improve(&values[target], offer, is_shared)) continue;
      }
      insert(&s->waiting, target, is_shared);
    }
  }
  return 0;
}

/* Pushes the next rows of `walk`. Returns the work that was, so 0 at its end, or else a fault. */
INLINE i64 push_batch(Search *s, const Edges *out, char *scratch, Walk *walk, int is_shared) {
  i64 rows[BATCH], count = 0, work = 0;
  Range ranges[BATCH];
  for (; count < BATCH && (rows[count] = next_row(walk)) >= 0; count++) {
    if (!range_of(out, rows[count], &ranges[count])) return UNREADABLE;
    prefetch_row(out->columns, ranges[count].first);
    for (int i = 0; i < FIELDS; i++) prefetch_row(out->fields[i], ranges[count].first);
  }
  for (i64 i = 0; i < count; i++) {
    i64 fault = push_row(s, out, scratch, rows[i], ranges[i], is_shared);
    if (fault) return fault;
    work += 1 + ranges[i].last - ranges[i].first;
  }
  return work;
}

/* Returns whether the row is to wait, or else a fault. */
INLINE i64 pull_row(Search *s, const Edges *in, char *scratch, i64 row, Range range) {
  const u64 nodes = s->nodes, *frontier = s->frontier.bits;
  const int level = is_level(s);
  const void *fields[FIELDS + 1];
  value_t old = level ? 0 : s->values[row], best = old;
  for (Run run; range.first < range.last; range.first += run.count) {
    if (!(run = next_run(in, range, FIELDS, fields)).count) return UNREADABLE;
    for (i64 edge = 0; edge < run.count; edge++) {
      u64 source = column_of(run, edge);
      if (source >= nodes) return UNREADABLE;
      if (!has(frontier, source)) continue;
      if (level) return 1;
      value_t offer = message(load(&s->sent[source]), source, row, edge, fields, s->inputs, scratch);
      if (offer != offer) return NOT_A_NUMBER;
      best = is_better(offer, best) ? offer : best;
    }
  }
  if (!is_better(best, old)) return 0;
  __atomic_store(&s->values[row], &best, __ATOMIC_RELAXED);
  return 1;
}

/* The 64 rows of one word. Returns their work, or else a fault. */
INLINE i64 pull_word(Search *s, const Edges *in, char *scratch, i64 at, i64 *open_edges) {
  u64 open = ORDER == BREADTH_FIRST ? ~s->visited[at] : ~(u64)0, changed = 0;
  i64 work = 1;
  for (Range range; open; open &= open - 1) {
    i64 row = at * 64 + __builtin_ctzll(open);
    if (row >= s->nodes) break;
    if (!range_of(in, row, &range)) return UNREADABLE;
    i64 waits = pull_row(s, in, scratch, row, range), degree = range.last - range.first;
    if (waits < 0) return waits;
    changed |= (u64)waits << (row & 63);
    *open_edges += ORDER == BREADTH_FIRST && waits ? 0 : degree;
    work += 1 + degree;
  }
  s->waiting.bits[at] |= changed;
  return work;
}

/* Hands a thread the next stretch of `length` items, which have about `edges` in all. */
static int take_stretch(Search *s, i64 length, i64 edges, Walk *walk) {
  i64 step = 1 + length / maximum_i64(64, edges >> 18);
  walk->at = __atomic_fetch_add(&s->taken, step, __ATOMIC_RELAXED);
  walk->end = minimum_i64(walk->at + step, length);
  return walk->at < length;
}

i64 push(Search *s, const Edges *out, char *scratch) {
  Walk walk = walk_over(&s->frontier);
  for (i64 work = 0, done; work < QUOTA;) {
    if (!take_stretch(s, length_of(&s->frontier), s->frontier_edges, &walk)) return FINISHED;
    while ((done = push_batch(s, out, scratch, &walk, 1)) > 0) work += done;
    if (done < 0) return done;
  }
  return PAUSED;
}

i64 pull(Search *s, const Edges *in, char *scratch) {
  Walk walk;
  for (i64 work = 0; work < QUOTA;) {
    if (!take_stretch(s, s->waiting.words, s->edges, &walk)) return FINISHED;
    i64 open_edges = 0;
    for (i64 at = walk.at; at < walk.end; at++) {
      i64 done = pull_word(s, in, scratch, at, &open_edges);
      if (done < 0) return done;
      work += done;
    }
    __atomic_fetch_add(&s->open_edges, open_edges, __ATOMIC_RELAXED);
  }
  return PAUSED;
}

/* Choosing a frontier. */

/* Best first is delta-stepping whose next bucket is as wide as it must be to hold about an eighth
   of the waiting rows. So no scale of values is special, and none makes a bucket empty. */
static value_t end_of_bucket(const Search *s) {
  i64 count = minimum_i64(s->waiting.count, VALUE_SAMPLES);
  i64 wanted = (count + 7) / 8, kept = 0;
  value_t best[VALUE_SAMPLES + 1];
  for (i64 i = 0; i < count; i++) {
    value_t value = s->values[row_along(&s->waiting, i, count)];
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

/* Only best first leaves rows waiting. */
static void admit_from_list(Search *s, const value_t *mark) {
  i64 *waiting = s->waiting.list, *frontier = s->frontier.list, joined = 0, left = 0;
  for (i64 i = 0, count = s->waiting.count; i < count; i++) {
    i64 row = waiting[i], is_in = joins(s, row, mark);
    frontier[joined] = row;
    joined += is_in;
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

/* Some graphs make buckets send from the same rows again and again. Dijkstra's order cannot, so
   it takes over. Its queue is a tournament whose leaves are the best row of each word, or -1. */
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
    next = winner(s, next, (best & ~(i64)63) + __builtin_ctzll(word));
  replay(s, best >> 6, next);
}

static i64 choose_frontier(Search *s, char *scratch, int can_push) {
  value_t value, *mark = 0;
  if (ORDER == BEST_FIRST && s->patience < 0) return admit_the_best(s), 0;
  if (!s->waiting.count) return s->frontier.count = 0;
  if (ORDER == BEST_FIRST && can_push && s->waiting.count < s->whole_buckets) {
    value = end_of_bucket(s), mark = &value;
  } else if (is_level(s) && s->frontier.count) {
    value_t last = s->values[row_along(&s->frontier, 0, 1)];
    value = message(last, 0, 0, 0, 0, s->inputs, scratch), mark = &value;
    if (value != value) return NOT_A_NUMBER;
  }
  if (ORDER == BEST_FIRST && can_push) s->patience -= s->waiting.count / 8;
  (is_listed(&s->waiting) ? admit_from_list : admit_from_bitmap)(s, mark);
  return 0;
}

/* From a sample of the frontier's degrees, or from the mean degree if it is dense. */
static i64 edges_of_frontier(const Search *s, const Edges *out) {
  i64 count = s->frontier.count, step = 1 + count / DEGREE_SAMPLES, sum = 0;
  if (!out || !is_listed(&s->frontier)) return (f64)count / s->nodes * s->edges;
  Range range;
  for (i64 i = 0; i < count; i += step) {
    if (!range_of(out, s->frontier.list[i], &range) || range.last > s->edges) return UNREADABLE;
    sum += range.last - range.first;
  }
  return sum * step;
}

/* The rounds. */

static i64 begin_large_round(Search *s) {
  RowSet *frontier = &s->frontier;
  if (is_listed(frontier)) {
    __builtin_memset(frontier->bits, 0, frontier->words * sizeof(u64));
    for (i64 i = 0; i < frontier->count; i++)
      frontier->bits[frontier->list[i] >> 6] |= bit_of(frontier->list[i]);
  }
  s->is_large = 1, s->taken = 0;
  return LARGE_ROUND;
}

/* The first frontier has its bits in `waiting`. */
i64 start(Search *s) {
  list_anew(&s->waiting);
  Walk walk = walk_over(&s->waiting);
  s->is_level = 1;
  for (i64 first = next_row(&walk), row; (row = next_row(&walk)) >= 0;)
    s->is_level &= s->values[row] == s->values[first];
  return s->is_level = is_level(s);
}

/* Without out-edges, every round is a large one. */
i64 advance(Search *s, const Edges *out, char *scratch) {
  if (s->is_large) list_anew(&s->waiting), s->is_large = 0;
  for (i64 work = 0, done; work < QUOTA; work += BATCH) {
    if ((done = choose_frontier(s, scratch, out != 0)) < 0) return done;
    if (!s->frontier.count || !s->rounds_left--) return FINISHED;
    if ((s->frontier_edges = edges_of_frontier(s, out)) < 0) return UNREADABLE;
    if (!out) return begin_large_round(s);
    s->lazy_rows -= s->frontier.count;
    if (s->frontier_edges > s->small_round || s->lazy_rows < 0) return begin_large_round(s);
    Walk walk = walk_over(&s->frontier);
    while ((done = push_batch(s, out, scratch, &walk, 0)) > 0) {
      s->patience -= done;
      if (ORDER == BREADTH_FIRST) s->open_edges -= done;
      if ((work += done) > 4 * QUOTA) return begin_large_round(s); /* sending again is harmless */
    }
    if (done < 0) return done;
  }
  return PAUSED;
}
