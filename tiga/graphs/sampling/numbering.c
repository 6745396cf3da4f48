/* Numbers nodes in the order in which they are first met, through a hash table with linear probing.
   A slot has one more than a node's number, so 0 is empty. */

#include <stdint.h>
#include <string.h>

enum { AHEAD = 16 };

static inline uint64_t home(int64_t node, int64_t bits) {
  return (uint64_t)node * 0x9e3779b97f4a7c15 >> (64 - bits);
}

/* The node's slot, or the empty one that it would take. */
static inline uint32_t *find(uint32_t *table, int64_t bits, const int64_t *nodes, int64_t node) {
  uint64_t slot = home(node, bits), mask = ((uint64_t)1 << bits) - 1;
  while (table[slot] && nodes[table[slot] - 1] != node) slot = (slot + 1) & mask;
  return &table[slot];
}

/* Replaces each of `met` by its place in `nodes`, which has `known` of them and gains the others.
   Returns how many it then has. The table has 2^bits slots, more than there can be nodes. */
int64_t number(int64_t *nodes, int64_t known, int64_t *met, int64_t count, uint32_t *table,
               int64_t bits) {
  memset(table, 0, sizeof *table << bits);
  for (int64_t i = known; i > 0; i--) /* backwards, so that a repeated seed has its first place */
    *find(table, bits, nodes, nodes[i - 1]) = i;
  for (int64_t i = 0; i < count; i++) {
    if (i + AHEAD < count) __builtin_prefetch(&table[home(met[i + AHEAD], bits)]);
    uint32_t *slot = find(table, bits, nodes, met[i]);
    if (!*slot) nodes[known++] = met[i], *slot = known;
    met[i] = *slot - 1;
  }
  return known;
}
