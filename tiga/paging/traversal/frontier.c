/* The rounds of a traversal. In each, the rows of the frontier send a message along their
   out-edges. A row keeps one that is better than its value, and then waits to join a frontier.

   Small rounds follow each other in `advance`, on one thread. For a large one it returns, and
   Python calls `push` or `pull` on every thread. All three also return when it is time to pause. */

#include "tiga/paging/traversal/edges.h"
#include "tiga/paging/traversal/row_set.h"
#include "tiga/paging/traversal/search.h"
#include "tiga/paging/traversal/sending.h"
#include "tiga/paging/traversal/choosing.h"

#define DEGREE_SAMPLES 64
#define FEW_ROWS 32 /* after a pull, for more than these Python chooses the direction */
#define STRETCH_EDGES (1 << 18)
#define LEAST_STRETCHES 64 /* so that the threads end together */

INLINE void count_pushed(Search *s, i64 work) {
  if (ORDER == BEST_FIRST) __atomic_fetch_sub(&s->patience, work, __ATOMIC_RELAXED);
  if (ORDER == BREADTH_FIRST) __atomic_fetch_sub(&s->open_edges, work, __ATOMIC_RELAXED);
}

/* Hands a thread its next stretch of `length` items, which have about `edges` in all. */
static int take_stretch(Search *s, i64 length, i64 edges, Walk *walk) {
  i64 step = 1 + length / maximum_i64(LEAST_STRETCHES, edges / STRETCH_EDGES);
  walk->at = __atomic_fetch_add(&s->taken, step, __ATOMIC_RELAXED);
  walk->end = minimum_i64(walk->at + step, length);
  return walk->at < length;
}

i64 push(Search *s, const Edges *out, char *scratch, i64 thread) {
  RowSet found = {s->waiting.bits + thread % s->copies * s->waiting.words};
  Walk walk = walk_over(&s->frontier);
  for (i64 pause = time_to_pause(); now() < pause;) {
    if (!take_stretch(s, length_of(&s->frontier), s->frontier_edges, &walk)) return FINISHED;
    i64 work = push_rows(s, out, scratch, walk, &found, INT64_MAX, 1);
    if (work < 0) return work;
    count_pushed(s, work);
  }
  return PAUSED;
}

i64 pull(Search *s, const Edges *in, char *scratch) {
  Walk walk;
  for (i64 pause = time_to_pause(); now() < pause;) {
    if (!take_stretch(s, s->waiting.words, s->edges, &walk)) return FINISHED;
    i64 open_edges = 0;
    for (i64 at = walk.at, count; at < walk.end; at++, open_edges += count)
      if ((count = pull_word(s, in, scratch, at)) < 0) return count;
    __atomic_fetch_add(&s->open_edges, open_edges, __ATOMIC_RELAXED);
  }
  return PAUSED;
}

/* From a sample of its rows, or from the graph's mean degree where that will do. */
static i64 edges_of_frontier(Search *s, const Edges *out) {
  i64 count = s->frontier.count, samples = minimum_i64(count, DEGREE_SAMPLES), sum = 0;
  if (!out || s->was_pulled || count > s->nodes / 8) return (f64)count / s->nodes * s->edges;
  i64 rows[DEGREE_SAMPLES];
  Range range;
  sample(&s->frontier, rows, samples);
  for (i64 i = 0; i < samples; i++) {
    if (!range_of(out, rows[i], &range)) return UNREADABLE;
    sum += minimum_i64(range.last - range.first, s->edges);
  }
  s->rows_read += samples;
  return (f64)sum / samples * count;
}

static i64 begin_large_round(Search *s, const Edges *out) {
  RowSet *frontier = &s->frontier;
  if ((s->frontier_edges = edges_of_frontier(s, out)) < 0) return UNREADABLE;
  s->degree = s->frontier_edges / frontier->count;
  if (is_listed(frontier)) set_bits_anew(frontier);
  s->is_large = 1, s->taken = 0;
  return LARGE_ROUND;
}

static void end_large_round(Search *s) {
  u64 *bits = s->waiting.bits;
  for (i64 copy = 1, words = s->waiting.words; copy < s->copies; copy++)
    for (u64 *own = bits + copy * words, at = 0; at < (u64)words; at++)
      bits[at] |= own[at], own[at] = 0;
  list_anew(&s->waiting);
  s->is_large = 0;
}

/* Returns the round's work, or a fault, or 0 if it is not small. If that shows only on the way,
   some messages will be sent again, which changes nothing. */
static i64 try_small_round(Search *s, const Edges *out, char *scratch) {
  i64 rows = s->frontier.count;
  if (!out || (s->was_pulled && rows > FEW_ROWS) || s->rows_read + rows > s->next_review) return 0;
  if (rows * (1 + s->degree) > s->small_round) return 0;
  RowSet found = s->waiting;
  i64 work = push_rows(s, out, scratch, walk_over(&s->frontier), &found, s->small_round, 0);
  s->waiting.count = found.count;
  if (work < 0 || work > s->small_round) return minimum_i64(work, 0);
  s->rows_read += rows, s->degree = work / rows - 1, s->was_pulled = 0;
  count_pushed(s, work);
  return work;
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
  if (s->is_large) end_large_round(s);
  for (i64 pause = time_to_pause(); now() < pause;) {
    for (i64 work = 0, done; work < WORK_BETWEEN_CLOCKS; work += done) {
      if ((done = choose_frontier(s, scratch, out != 0)) < 0) return done;
      if (!s->frontier.count || !s->rounds_left--) return FINISHED;
      if ((done = try_small_round(s, out, scratch)) < 0) return done;
      if (!done) return begin_large_round(s, out);
    }
  }
  return PAUSED;
}
