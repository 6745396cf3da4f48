/* Louvain's local moving: a row joins the neighbouring community that raises modularity most.

   The rows of a batch choose side by side, all from the state before the batch. One thread then
   makes their moves in row order, each only if it still gains. So neither the number of threads
   nor the cuts between pages can change the result. */

#include <string.h>

#include "tiga/algorithms/communities/level.h"

#define STEADY (7.0 / 8) /* the least ratio between a total before a batch and during it */

typedef struct {
  int64_t target;                 /* the row's own community if it stays */
  double weight;                  /* of all its edges */
  double pull;                    /* of its edges to the target, less those to its own community */
  double own_total, target_total; /* as they were before the batch */
} move_t;

typedef struct {
  const level_t *level;
  const double *resolution;
  int32_t *community;
  double *totals; /* the weight of each community's rows */
  tallies_t *tallies;
  move_t *moves; /* one for each row of a batch */
  double *gain;  /* of all moves so far, in weight */
  int64_t nodes, batch_rows;
  uint64_t seed, skips_half;
} state_t;

/* The finalizer of SplitMix64, which maps no two numbers to one. */
static inline uint64_t mixed(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
  return bits ^ bits >> 31;
}

/* The weight that chance would put between a row and each unit of a community's total. */
static inline double expected(const state_t *state, double weight) {
  return *state->resolution * (weight / state->level->total);
}

/* An integer that orders labels by their gains, and equal gains by a hash that never collides. */
static inline int64_t preference(double gain, int32_t label, uint32_t salt) {
  int64_t bits;
  memcpy(&bits, &gain, sizeof bits);
  bits ^= bits >> 63 & INT64_MAX;
  return (bits & ~(int64_t)INT32_MAX) | ((label ^ salt) * 0x9E3779B1u & INT32_MAX);
}

/* Empties the tally. */
static inline move_t best_move(const state_t *state, tally_t *tally, int64_t row, uint32_t salt) {
  const double *totals = state->totals;
  double weight = tally->sum, price = expected(state, weight), to_own = 0;
  int32_t own = state->community[row];
  entry_t target = {own, 0};
  int64_t best = INT64_MIN;
  for (int64_t i = 0; i < num_entries(tally); i++) {
    entry_t entry = take_entry(tally, i);
    if (entry.label == own) {
      to_own += entry.amount;
    } else if (entry.amount) {
      int64_t rank = preference(entry.amount - price * totals[entry.label], entry.label, salt);
      if (rank > best) best = rank, target = entry;
    }
  }
  double pull = target.amount - to_own;
  if (pull <= price * (totals[target.label] - totals[own] + weight)) return (move_t){own};
  return (move_t){target.label, weight, pull, totals[own], totals[target.label]};
}

static inline void choose(const state_t *state, const page_t *page, int64_t thread, int64_t row) {
  move_t *move = &state->moves[row & (state->batch_rows - 1)];
  uint64_t salt = mixed(state->seed + row);
  move->target = state->community[row];
  if (salt & state->skips_half) return;
  tally_t tally = open_tally(state->tallies, page, thread, row);
  add_row(&tally, page, row, state->community, state->level->ceiling, state->level->has_loops);
  if (!page->suspends && tally.count) *move = best_move(state, &tally, row, salt >> 32);
  close_tally(state->tallies, page, &tally);
}

/* Earlier moves of the batch may have taken away what this one was for: the target has shrunk,
   or the row's own community has grown. Without that test, neighbours would swap for ever. */
static inline void make(const state_t *state, int64_t row, const move_t *move) {
  int32_t own = state->community[row];
  if (move->target == own) return;
  double *from = &state->totals[own], *to = &state->totals[move->target];
  double gain = move->pull - expected(state, move->weight) * (*to - *from + move->weight);
  if (gain <= 0 || *to < move->target_total * STEADY || *from * STEADY > move->own_total) return;
  *from -= move->weight;
  *to += move->weight;
  state->community[row] = move->target;
  *state->gain += gain;
}

int64_t choose_moves(page_t *page, int64_t thread, const state_t *state) {
  for (span_t span; take_rows(page, &span);)
    for (int64_t row = span.begin; row < span.end; row++) choose(state, page, thread, row);
  return 0;
}

/* The rows before `end` have chosen. Makes their moves, if that completes a batch. */
int64_t end_batch(const page_t *page, const state_t *state, int64_t end) {
  if (page->suspends || (end & (state->batch_rows - 1) && end < state->nodes)) return 0;
  int64_t first = (end - 1) & -state->batch_rows;
  for (int64_t row = first; row < end; row++) make(state, row, &state->moves[row - first]);
  return 0;
}

int64_t move_on_one_thread(const page_t *page, const state_t *state) {
  for (int64_t row = page->first_row; row < page->first_row + page->rows; row++) {
    choose(state, page, 0, row);
    end_batch(page, state, row + 1);
  }
  return 0;
}

/* Labels each community by its first row. Returns their number. */
int64_t label_by_first_rows(int32_t *community, int64_t nodes, int32_t *first_rows) {
  int64_t count = 0;
  for (int64_t row = nodes - 1; row >= 0; row--) first_rows[community[row]] = row;
  for (int64_t row = 0; row < nodes; row++) {
    community[row] = first_rows[community[row]];
    count += community[row] == row;
  }
  return count;
}
