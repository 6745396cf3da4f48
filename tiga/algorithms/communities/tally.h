/* A tally adds up one row's edges by the labels of their other ends. `tally.py` is its other half.
   The file that includes this defines `amount_t`.

   A row uses the front of its thread's hash table, so that a short row stays in the nearest cache.
   Rows too long for that table take turns with one array that has a place for every label. */

#include <sched.h>

#include "tiga/graphs/sweeping/page.h"

typedef struct {
  amount_t *amounts; /* zero in free slots */
  int32_t *labels;   /* of the slots; null where a label is its own slot */
  int32_t *used;     /* the slots that are not free, unless they are more than `most_used` */
  int64_t slots, most_used, is_shared, count;
  double sum; /* of the weights of all its edges */
} tally_t;

typedef struct {
  int64_t num_labels;
  tally_t tables; /* those of all threads, end to end */
  tally_t shared;
  int64_t is_locked;
} tallies_t;

typedef struct {
  int32_t label;
  amount_t amount;
} entry_t;

enum { SLOTS_PER_EDGE = 16, BLOCK = 64 };

/* An empty tally for the row or, if the row began in an earlier page, the one from there. */
static inline tally_t open_tally(tallies_t *all, const page_t *page, int64_t thread, int64_t row) {
  int64_t edges = 1;
  for (int side = 0; side < page->sides; side++) edges += edges_of(page, side, row).count;
  tally_t tally = all->tables;
  int fits = 2 * edges <= tally.slots || all->num_labels <= tally.slots;
  if (page->resumes || page->suspends || !fits) {
    while (__atomic_exchange_n(&all->is_locked, 1, __ATOMIC_ACQUIRE)) sched_yield();
    return all->shared;
  }
  tally.amounts += thread * tally.slots;
  tally.labels += thread * tally.slots;
  tally.used += thread * tally.slots;
  int64_t wanted = INT64_C(1) << (63 - __builtin_clzll(SLOTS_PER_EDGE * edges));
  if (wanted < tally.slots) tally.slots = wanted;
  if (tally.slots >= all->num_labels) tally.labels = 0;
  return tally;
}

/* Unless the row goes on in the next page, the caller has taken all entries. */
static inline void close_tally(tallies_t *all, const page_t *page, const tally_t *tally) {
  if (!tally->is_shared) return;
  all->shared = *tally;
  if (!page->suspends) all->shared.count = all->shared.sum = 0;
  __atomic_store_n(&all->is_locked, 0, __ATOMIC_RELEASE);
}

/* It has no branch on whether the label is new, which no CPU could predict. */
static inline void add(tally_t *tally, int32_t label, amount_t amount) {
  uint32_t slot = label;
  if (tally->labels) {
    slot = (uint64_t)(slot * 0x9E3779B1u) * tally->slots >> 32;
    while ((tally->labels[slot] ^ label) & -(tally->amounts[slot] != 0))
      slot = (slot + 1) & (tally->slots - 1);
    tally->labels[slot] = label;
  }
  amount_t before = tally->amounts[slot];
  if (tally->count < tally->most_used) tally->used[tally->count] = slot;
  tally->count += before == 0;
  tally->amounts[slot] = before + amount;
}

/* The nearest multiple of 2^-52 * `ceiling`. Sums of those are exact, whatever their order. */
static inline double rounded(double weight, double ceiling) { return weight + ceiling - ceiling; }

/* Adds at most BLOCK edges. Their labels are fetched first, so that the cache misses overlap. */
static inline void add_block(tally_t *tally, edges_t edges, int64_t row, const int32_t *label_of,
                             double ceiling, int sums_loops) {
  int32_t labels[BLOCK], any = 0, all = -1;
  for (int i = 0; i < edges.count; i++) {
    labels[i] = label_of[edges.columns[i]];
    any |= labels[i], all &= labels[i];
  }
  if (!edges.weights) {
    tally->sum += edges.count;
    if (any == all) add(tally, labels[0], edges.count); /* usual, once communities have formed */
    else for (int i = 0; i < edges.count; i++) add(tally, labels[i], 1);
    return;
  }
  for (int i = 0; i < edges.count; i++) {
    double weight = rounded(edges.weights[i], ceiling);
    int is_loop = edges.columns[i] == row;
    if (weight > 0 && !is_loop) add(tally, labels[i], weight);
    if (sums_loops || !is_loop) tally->sum += weight;
  }
}

/* Adds the row's edges in this page. A loop with a weight counts for no label. */
static inline void add_row(tally_t *tally, const page_t *page, int64_t row, const int32_t *label_of,
                           double ceiling, int sums_loops) {
  for (int side = 0; side < page->sides; side++) {
    edges_t edges = edges_of(page, side, row);
    for (int64_t first = 0; first < edges.count; first += BLOCK) {
      int64_t count = edges.count - first < BLOCK ? edges.count - first : BLOCK;
      edges_t block = {count, edges.columns + first, edges.weights ? edges.weights + first : 0};
      add_block(tally, block, row, label_of, ceiling, sums_loops);
    }
  }
}

/* How many entries there are to take. Some may have no amount, and their order is arbitrary. */
static inline int64_t num_entries(const tally_t *tally) {
  return tally->count > tally->most_used ? tally->slots : tally->count;
}

static inline entry_t take_entry(tally_t *tally, int64_t index) {
  int32_t slot = tally->count > tally->most_used ? index : tally->used[index];
  entry_t entry = {tally->labels ? tally->labels[slot] : slot, tally->amounts[slot]};
  tally->amounts[slot] = 0;
  return entry;
}
