/* SplitMix64. Each row starts from a key of its own, so its draws depend on no other row, and so
   neither on the threads nor on the budget. */

#include <stdint.h>

typedef struct { uint64_t state; } Random;

static inline uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static inline Random random_from(uint64_t key) { return (Random){mixed(key)}; }

static inline uint64_t random_bits(Random *random) {
  return mixed(random->state += 0x9e3779b97f4a7c15);
}

static inline int64_t random_below(Random *random, int64_t bound) {
  return (unsigned __int128)random_bits(random) * (uint64_t)bound >> 64;
}

/* At least 0, and less than 1. */
static inline double random_fraction(Random *random) {
  return (random_bits(random) >> 11) * 0x1p-53;
}
