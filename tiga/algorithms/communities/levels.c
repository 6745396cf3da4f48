/* Sums over a level's edges, and the pairs of communities that become the next level's edges.
   Each routine takes a whole page, on one thread. */

#include "tiga/algorithms/communities/level.h"

#define FOR_EACH_ROW(page, row, edges)                                             \
  for (int64_t row = page->first_row; row < page->first_row + page->rows; row++)   \
    for (int side = 0; side < page->sides; side++)                                 \
      for (edges_t edges = edges_of(page, side, row); edges.count; edges.count = 0)

static inline double weight_of(const level_t *level, int64_t row, edges_t edges, int64_t edge) {
  if (!edges.weights) return 1; /* such a level has no loops */
  if (edges.columns[edge] == row && !level->has_loops) return 0;
  return rounded(edges.weights[edge], level->ceiling);
}

/* Adds each row's weight to the total of its community. */
int64_t add_totals(const page_t *page, const level_t *level, const int32_t *community,
                   double *totals) {
  FOR_EACH_ROW(page, row, edges) {
    double total = totals[community[row]];
    if (!edges.weights) total += edges.count;
    else for (int64_t i = 0; i < edges.count; i++) total += weight_of(level, row, edges, i);
    totals[community[row]] = total;
  }
  return 0;
}

/* Adds up the weights of the edges whose ends are in one community. */
int64_t add_inside(const page_t *page, const level_t *level, const int32_t *community,
                   double *inside) {
  double sum = *inside;
  FOR_EACH_ROW(page, row, edges)
    for (int64_t i = 0; i < edges.count; i++)
      sum += (community[edges.columns[i]] == community[row]) * weight_of(level, row, edges, i);
  *inside = sum;
  return 0;
}

/* From each community's first row to 0, 1, 2 and so on. Returns their number. */
int64_t renumber(int32_t *community, int64_t nodes) {
  int32_t count = 0;
  for (int64_t row = 0; row < nodes; row++)
    community[row] = community[row] == row ? count++ : community[community[row]];
  return count;
}

enum { RECENT_BITS = 12 };

/* Lists the edges as keys `row's community << shift | column's community`, with their weights.
   An edge whose key was listed lately is added to that entry. Returns the number of entries. */
int64_t list_pairs(const page_t *page, const level_t *level, const int32_t *community,
                   int64_t shift, int64_t *keys, double *weights) {
  int32_t recent[1 << RECENT_BITS] = {0}; /* places in the list, by a hash of their keys */
  int64_t count = 0;
  FOR_EACH_ROW(page, row, edges) {
    int64_t first = count; /* the keys wait behind the list, so that their cache misses overlap */
    for (int64_t i = 0; i < edges.count; i++)
      keys[first + i] = (int64_t)community[row] << shift | community[edges.columns[i]];
    for (int64_t i = 0; i < edges.count; i++) {
      int64_t key = keys[count] = keys[first + i];
      int32_t *place = &recent[key * 0x9E3779B97F4A7C15u >> (64 - RECENT_BITS)];
      weights[count] = 0;
      *place = keys[*place] == key ? *place : count;
      weights[*place] += weight_of(level, row, edges, i);
      count += *place == count;
    }
  }
  return count;
}
