/* One of the graphs that Louvain works on, as `levels.py` describes it. */

#include <stdint.h>

typedef double amount_t;

#include "tiga/algorithms/communities/tally.h"

typedef struct {
  double total;     /* of all rows' weights, so twice that of the edges */
  double ceiling;   /* for `rounded` */
  double has_loops; /* 1 if they count, or else 0 */
} level_t;

/* The finalizer of SplitMix64, which maps no two numbers to one. */
static inline uint64_t mixed(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
  return bits ^ bits >> 31;
}
