#include <stdint.h>

/* Counts keys into the `rows` degrees from row `first` on, until one lies outside them.
   Returns how many it counted. */
int64_t count_keys(const int64_t *keys, int64_t count, int64_t first, int64_t *degrees,
                   int64_t rows) {
    int64_t i = 0;
    for (; i < count && (uint64_t)keys[i] - first < (uint64_t)rows; i++) degrees[keys[i] - first]++;
    return i;
}
