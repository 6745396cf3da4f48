/* A set of rows as a bitmap, in which each word knows how many members come before it. */

#include <stdint.h>

typedef struct {
  uint64_t bits;
  int64_t before;
} Word;

/* The row's place among the members, or -1 if it is none. */
static inline int64_t rank_of(const Word *words, int64_t row) {
  Word word = words[row >> 6];
  uint64_t bit = (uint64_t)1 << (row & 63);
  return word.bits & bit ? word.before + __builtin_popcountll(word.bits & (bit - 1)) : -1;
}
