/* A set of integers from `lowest` on, which can say how many of its members are below a given one. */

#include "tiga/paging/ranked_bitmap.h"

int64_t insert(Word *words, int64_t lowest, const int64_t *ids, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint64_t offset = ids[i] - lowest;
        words[offset / 64].bits |= 1ull << offset % 64;
    }
    return 0;
}

int64_t replace_by_ranks(const Word *words, int64_t lowest, int64_t *ids, int64_t count) {
    for (int64_t i = 0; i < count; i++) ids[i] = rank_of(words, ids[i] - lowest);
    return 0;
}
