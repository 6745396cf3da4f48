#include <stdint.h>

enum { LOOKAHEAD = 16 };

/* Replaces each id by its position in `sorted`, which holds it. The ids whose distance from the
   lowest, shifted, is b lie from starts[b] to starts[b + 1]. */
int64_t replace_by_positions(const int64_t *sorted, const uint32_t *starts, int64_t shift,
                             int64_t *ids, int64_t count) {
    const uint64_t lowest = sorted[0];
    for (int64_t i = 0; i < count; i++) {
        if (i + 2 * LOOKAHEAD < count) {
            __builtin_prefetch(&starts[(ids[i + 2 * LOOKAHEAD] - lowest) >> shift]);
            __builtin_prefetch(&sorted[starts[(ids[i + LOOKAHEAD] - lowest) >> shift] + 1]);
        }
        const uint32_t *bounds = &starts[(ids[i] - lowest) >> shift];
        int64_t at = bounds[0];
        for (int64_t left = bounds[1] - at; left > 1; left -= left / 2)
            at += sorted[at + left / 2] <= ids[i] ? left / 2 : 0;
        ids[i] = at;
    }
    return 0;
}
