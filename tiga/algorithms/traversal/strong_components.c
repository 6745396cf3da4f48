/* Tarjan's depth-first search, without recursion and in Pearce's smaller form. It follows the
   in-edges, since reversing every edge changes no component.

   A row's mark is 0 until it is visited. Then it is the earliest visit that the row is known to
   reach, counted from 1, and at last ~label. As unsigned numbers, those are later than any visit.
   One array holds both stacks, since no row is on both: the path grows from its start, and the
   finished rows that have no label yet from its end. */

#include "tiga/paging/traversal/edges.h"

enum { TOO_MANY_EDGES = -2, FINISHED = 0, PAUSED };

#define LOWERED 0x80000000u /* on the path: the row reaches an earlier one, so it is no root */

typedef struct {
  uint64_t next_root, visits, depth, unlabelled;
} State;

typedef struct {
  State at;
  uint64_t nodes;
  uint32_t *marks, *stacks;
  uint32_t *edges_done; /* for each row of the path */
} Search;

static inline void enter(Search *s, uint32_t row) {
  s->marks[row] = ++s->at.visits;
  s->edges_done[s->at.depth] = 0;
  s->stacks[s->at.depth++] = row;
}

static inline int enter_next_root(Search *s) {
  while (s->at.next_root < s->nodes && s->marks[s->at.next_root]) s->at.next_root++;
  return s->at.next_root < s->nodes && (enter(s, s->at.next_root), 1);
}

static inline void lower(Search *s, uint32_t mark) {
  uint32_t *top = &s->stacks[s->at.depth - 1], *own = &s->marks[*top & ~LOWERED];
  if (mark < *own) *own = mark, *top |= LOWERED;
}

/* The root's component is itself, and the unlabelled rows that were visited after it. */
static void label_component(Search *s, uint32_t root) {
  uint32_t *first = s->stacks + s->nodes - s->at.unlabelled, *end = first, least = root;
  for (; end < s->stacks + s->nodes && s->marks[*end] >= s->marks[root]; end++)
    least = *end < least ? *end : least;
  for (uint32_t *row = first; row < end; row++) s->marks[*row] = ~least;
  s->marks[root] = ~least;
  s->at.unlabelled -= end - first;
}

static inline void leave(Search *s) {
  uint32_t top = s->stacks[--s->at.depth], row = top & ~LOWERED;
  if (!(top & LOWERED)) return label_component(s, row);
  s->stacks[s->nodes - ++s->at.unlabelled] = row;
  lower(s, s->marks[row]);
}

/* Goes on with the last row of the path: to its next unvisited neighbour, or else back.
   Returns the edges that it read, or a fault. */
static inline int64_t step(Search *s, const Edges *edges) {
  uint32_t *done = &s->edges_done[s->at.depth - 1];
  Range range;
  if (!range_of(edges, s->stacks[s->at.depth - 1] & ~LOWERED, &range)) return UNREADABLE;
  if (range.last - range.first > UINT32_MAX) return TOO_MANY_EDGES;
  const int64_t first = range.first, resumed = range.first += *done;
  for (Run run; range.first < range.last; range.first += run.count) {
    if (!(run = next_run(edges, range, 0, 0)).count) return UNREADABLE;
    for (int64_t edge = 0; edge < run.count; edge++) {
      uint64_t neighbour = column_of(run, edge);
      if (neighbour >= s->nodes) return UNREADABLE;
      if (!s->marks[neighbour]) {
        *done = range.first + edge + 1 - first;
        enter(s, neighbour);
        return range.first + edge - resumed;
      }
      lower(s, s->marks[neighbour]);
    }
  }
  leave(s);
  return range.last - resumed;
}

int64_t tarjan(const Edges *edges, State *state, uint64_t nodes, uint32_t *marks, uint32_t *stacks,
               uint32_t *edges_done) {
  Search s = {*state, nodes, marks, stacks, edges_done};
  for (int64_t pause = time_to_pause(); now() < pause;) {
    for (int64_t work = 0, read; work < WORK_BETWEEN_CLOCKS; work += 1 + read) {
      if (!s.at.depth && !enter_next_root(&s)) return FINISHED;
      if ((read = step(&s, edges)) < 0) return read;
    }
  }
  *state = s.at;
  return PAUSED;
}
