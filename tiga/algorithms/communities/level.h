/* One of the graphs that Louvain works on, as `levels.py` describes it. */

#include <stdint.h>

typedef double amount_t;

#include "tiga/algorithms/communities/tally.h"

typedef struct {
  double total;     /* of all rows' weights, so twice that of the edges */
  double ceiling;   /* for `rounded` */
  double has_loops; /* 1 if they count, or else 0 */
} level_t;
