/* Filling a ranked bitmap, and reading it. Values count from `lowest`. */

#include "tiga/paging/ranked_bitmap.h"

/* Returns how many of the values are new. */
int64_t insert(Word *words, int64_t lowest, const int64_t *values, int64_t count) {
  int64_t added = 0;
  for (int64_t i = 0; i < count; i++) {
    uint64_t offset = values[i] - lowest;
    added += !has_member(words, offset);
    words[offset / 64].bits |= 1ull << offset % 64;
  }
  return added;
}

int64_t rank_words(Word *words, int64_t count) {
  for (int64_t word = 0, before = 0; word < count; word++) {
    words[word].before = before;
    before += __builtin_popcountll(words[word].bits);
  }
  return 0;
}

int64_t replace_by_ranks(const Word *words, int64_t lowest, int64_t *values, int64_t count) {
  for (int64_t i = 0; i < count; i++) values[i] = rank_of(words, values[i] - lowest);
  return 0;
}

/* Lists the members in some words, and returns how many there are. */
int64_t list_members(const Word *words, int64_t lowest, int64_t begin, int64_t end,
                     int64_t *values) {
  int64_t count = 0;
  for (int64_t word = begin; word < end; word++)
    for (uint64_t bits = words[word].bits; bits; bits &= bits - 1)
      values[count++] = lowest + 64 * word + __builtin_ctzll(bits);
  return count;
}
