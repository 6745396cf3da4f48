/* Uniform draws. Without replacement this is Floyd's algorithm, which takes one step for each draw
   however long the range is. Nothing here reads the graph: a draw is an edge's position. */

#include <string.h>

#include "tiga/graphs/sampling/random.h"

/* Adds `value` to a hash set, whose empty slots are 0. Returns whether it is new there. */
static inline int add(int64_t *set, uint64_t mask, int64_t value) {
  uint64_t slot = (uint64_t)value * 0x9e3779b97f4a7c15 >> 20 & mask;
  for (; set[slot]; slot = (slot + 1) & mask)
    if (set[slot] == value + 1) return 0;
  set[slot] = value + 1;
  return 1;
}

static void draw_distinct(Random random, int64_t first, int64_t length, int64_t count, int64_t *set,
                          int64_t *out) {
  int64_t slots = 4;
  while (slots < 4 * count) slots *= 2;
  memset(set, 0, slots * sizeof *set);
  for (int64_t last = length - count; last < length; last++) {
    int64_t drawn = random_below(&random, last + 1);
    if (!add(set, slots - 1, drawn)) add(set, slots - 1, drawn = last);
    *out++ = first + drawn;
  }
}

/* Fills `positions`, from `offsets[row]` to `offsets[row + 1]`, out of each row's range.
   `set` has 8 slots for each draw of a row that does not take all of its range. */
int64_t draw(const int64_t (*ranges)[2], const uint64_t *keys, const int64_t *offsets, int64_t rows,
             int64_t replace, int64_t *set, int64_t *positions) {
  for (int64_t row = 0; row < rows; row++) {
    int64_t first = ranges[row][0], length = ranges[row][1] - first;
    int64_t count = offsets[row + 1] - offsets[row], *out = positions + offsets[row];
    Random random = random_from(keys[row]);
    if (replace)
      for (int64_t i = 0; i < count; i++) out[i] = first + random_below(&random, length);
    else if (count == length)
      for (int64_t i = 0; i < count; i++) out[i] = first + i;
    else if (count)
      draw_distinct(random, first, length, count, set, out);
  }
  return 0;
}

/* A Feistel network: a random permutation of the numbers that have twice `half` bits. */
static uint64_t permuted(uint64_t key, int half, uint64_t value) {
  uint64_t mask = ((uint64_t)1 << half) - 1, left = value >> half, right = value & mask;
  Random random = random_from(key);
  for (int round = 0; round < 8; round++) {
    uint64_t next = (left + mixed(right ^ random_bits(&random))) & mask;
    left = right;
    right = next;
  }
  return left << half | right;
}

/* Replaces each of `values` by its place in a shuffle of the numbers below `bound`, which is never
   stored. A place past the bound is permuted again. */
int64_t shuffle(uint64_t key, uint64_t bound, uint64_t *values, int64_t count) {
  int half = 4; /* a narrower network favours some orders */
  while (half < 32 && bound >> 2 * half) half++;
  for (int64_t i = 0; i < count; i++) {
    do values[i] = permuted(key, half, values[i]);
    while (values[i] >= bound);
  }
  return 0;
}
