/* One round of label propagation: each row takes the label that most of its edges lead to. */

#include <stdint.h>

typedef uint32_t amount_t;

#include "tiga/algorithms/communities/tally.h"

/* Ties go to the smallest label, and a row without edges keeps its own. */
static inline int32_t most_frequent(tally_t *tally, int32_t own) {
  uint64_t best = 0;
  for (int64_t i = 0; i < num_entries(tally); i++) {
    entry_t entry = take_entry(tally, i);
    uint64_t rank = (uint64_t)entry.amount << 32 | (uint32_t)~entry.label;
    best = rank > best ? rank : best;
  }
  return best ? (int32_t)~best : own;
}

/* Returns how many labels changed. */
int64_t relabel(page_t *page, int64_t thread, tallies_t *tallies, const int32_t *labels,
                int32_t *next) {
  int64_t changed = 0;
  for (span_t span; take_rows(page, &span);)
    for (int64_t row = span.begin; row < span.end; row++) {
      tally_t tally = open_tally(tallies, page, thread, row);
      add_row(&tally, page, row, labels, 0, 0);
      if (!page->suspends) {
        next[row] = most_frequent(&tally, labels[row]);
        changed += next[row] != labels[row];
      }
      close_tally(tallies, page, &tally);
    }
  return changed;
}

int64_t number(int32_t *labels, int64_t count) {
  for (int64_t row = 0; row < count; row++) labels[row] = row;
  return 0;
}
