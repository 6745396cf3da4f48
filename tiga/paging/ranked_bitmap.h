/* A set of integers from 0 on, which can say how many of its members are below a given one. */

#include <stdint.h>

typedef struct {
  uint64_t bits;
  int64_t before; /* the members in earlier words */
} Word;

static inline int has_member(const Word *words, uint64_t value) {
  return words[value / 64].bits >> value % 64 & 1;
}

static inline int64_t rank_of(const Word *words, uint64_t value) {
  Word word = words[value / 64];
  return word.before + __builtin_popcountll(word.bits & ((1ull << value % 64) - 1));
}
