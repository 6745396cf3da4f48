#include <stdint.h>

/* Makes one edge of equal sorted keys. `keys` gets its row. Returns the number of edges. */
int64_t merge_pairs(int64_t *keys, double *weights, int64_t count, int64_t shift,
                    int32_t *columns) {
  int64_t last = -1, last_key = -1;
  double sum = 0;
  for (int64_t i = 0; i < count; i++) {
    int is_new = keys[i] != last_key;
    last += is_new;
    last_key = keys[i];
    sum = weights[i] + (is_new ? 0 : sum);
    keys[last] = last_key >> shift;
    columns[last] = last_key - (keys[last] << shift);
    weights[last] = sum;
  }
  return last + 1;
}
