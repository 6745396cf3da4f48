/* Counting the uses of rows, and choosing those that a cache keeps for good. */

#include "tiga/paging/ranked_bitmap.h"

enum { AHEAD = 32 };

int64_t count_uses(const int64_t *rows, int64_t count, uint8_t *uses) {
  for (int64_t i = 0; i < count; i++) {
    if (i + AHEAD < count) __builtin_prefetch(&uses[rows[i + AHEAD]], 1);
    uses[rows[i]] += uses[rows[i]] < UINT8_MAX;
  }
  return 0;
}

/* `histogram` has 256 zeros, and gets the number of rows for each number of uses. */
int64_t count_rows(const uint8_t *uses, int64_t count, int64_t *histogram) {
  for (int64_t row = 0; row < count; row++) histogram[uses[row]]++;
  return 0;
}

/* The rows with more than `least` uses, and the first `ties` that have just that many. */
int64_t choose(const uint8_t *uses, int64_t count, int64_t least, int64_t ties, Word *words) {
  int64_t members = 0;
  for (int64_t row = 0; row < count; row++) {
    if (row % 64 == 0) words[row / 64] = (Word){0, members};
    uint64_t is_member = (uses[row] > least) | (uses[row] == least && ties-- > 0);
    words[row / 64].bits |= is_member << row % 64;
    members += is_member;
  }
  return members;
}
