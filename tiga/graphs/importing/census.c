/* Counts that the account reports, taken as the edges pass. A set of rows is a bitmap. */

#include <stdint.h>
#include <string.h>

enum { OPEN_ROW, LOOPS, DUPLICATES };

/* Counts loops and repeated pairs in edges that are grouped by destination. `seen` has the sources
   of the row that the last call left open, or is null if duplicates are not counted. */
int64_t count(const void *sources, int64_t is_wide, const int64_t *rows, int64_t edges,
              uint64_t *seen, int64_t words, int64_t *totals) {
#define SOURCE(i) (is_wide ? ((const uint64_t *)sources)[i] : ((const uint32_t *)sources)[i])
    int64_t loops = 0, duplicates = 0, first = -1; /* the open row's first edge, if it is here */
    int64_t row = totals[OPEN_ROW];
    for (int64_t i = 0; i < edges; i++) {
        uint64_t source = SOURCE(i);
        loops += source == (uint64_t)rows[i];
        if (!seen) continue;
        if (i + 16 < edges) __builtin_prefetch(&seen[SOURCE(i + 16) / 64], 1);
        if (rows[i] != row) {
            if (first < 0) memset(seen, 0, words * sizeof *seen);
            for (; first >= 0 && first < i; first++) seen[SOURCE(first) / 64] = 0;
            first = i;
            row = rows[i];
        }
        duplicates += seen[source / 64] >> source % 64 & 1;
        seen[source / 64] |= 1ull << source % 64;
    }
    totals[OPEN_ROW] = row;
    totals[LOOPS] += loops;
    totals[DUPLICATES] += duplicates;
    return 0;
}

/* Adds `rows` to `own` and to `any`, and returns how many came before one that only `any` had. */
int64_t claim(const int64_t *rows, int64_t count, uint64_t *own, uint64_t *any) {
    for (int64_t i = 0; i < count; i++) {
        uint64_t bit = 1ull << rows[i] % 64, word = rows[i] / 64;
        if (any[word] & ~own[word] & bit) return i;
        own[word] |= bit;
        any[word] |= bit;
    }
    return count;
}
