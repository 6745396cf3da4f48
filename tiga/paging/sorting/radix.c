/* The passes of a stable radix sort of tables; radix.py says when each one runs. */

#include <stdint.h>
#include <string.h>

/* A table is an array of these. Its first column holds the int64 keys. */
typedef struct {
    char *rows;
    int64_t row_bytes;
} Column;

enum { MAX_BUCKETS = 1 << 8, DIGIT_BITS = 12, FEW_ROWS = 24, BATCH = 512 };

/* Runs a statement with `size` a constant for the usual row sizes, so that memcpy is one move. */
#define WITH_ROW_SIZE(row_bytes, ...)                        \
    switch (row_bytes) {                                     \
    case 4: { const size_t size = 4; __VA_ARGS__; break; }   \
    case 8: { const size_t size = 8; __VA_ARGS__; break; }   \
    case 16: { const size_t size = 16; __VA_ARGS__; break; } \
    default: { const size_t size = row_bytes; __VA_ARGS__; } \
    }

/* Runs a statement for each `i` below `count`, with `word` = words[i]. Eight are loaded at once:
   on hosts that turn speculative store bypass off, a load waits for the address of every store
   before it, and the plain loop is much slower. */
#define FOR_EACH_WORD(words, count, ...)                                                \
    {                                                                                   \
        const volatile uint64_t *all = (const uint64_t *)(words);                       \
        int64_t i = 0;                                                                  \
        while (i + 8 <= (count)) {                                                      \
            uint64_t loaded[8];                                                         \
            _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) loaded[k] = all[i + k]; \
            _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++, i++) {                  \
                uint64_t word = loaded[k];                                              \
                __VA_ARGS__;                                                            \
            }                                                                           \
        }                                                                               \
        for (; i < (count); i++) {                                                      \
            uint64_t word = all[i];                                                     \
            __VA_ARGS__;                                                                \
        }                                                                               \
    }

static inline int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

static inline uint64_t prefix_of(int64_t key, int64_t lowest, int shift) {
    return ((uint64_t)key - (uint64_t)lowest) >> shift;
}

/* Stores the smallest and the largest key in `range`. Returns whether the keys ascend already. */
int64_t survey(const int64_t *keys, int64_t count, int64_t *range) {
    int64_t lowest = keys[0], highest = keys[0], descents = 0;
    for (int64_t i = 1; i < count; i++) {
        lowest = keys[i] < lowest ? keys[i] : lowest;
        highest = keys[i] > highest ? keys[i] : highest;
        descents += keys[i] < keys[i - 1];
    }
    range[0] = lowest;
    range[1] = highest;
    return descents == 0;
}

int64_t count_buckets(const int64_t *keys, int64_t count, int64_t lowest, int64_t shift,
                      int64_t *sizes) {
    FOR_EACH_WORD(keys, count, sizes[prefix_of(word, lowest, shift)]++)
    return 0;
}

/* Moves rows `begin` to `end` into their buckets, each of which is filled from `starts` on. */
int64_t scatter(const Column *from, const Column *to, int64_t columns, int64_t begin, int64_t end,
                int64_t lowest, int64_t shift, const int64_t *starts, int64_t buckets) {
    const int64_t *keys = (const int64_t *)from[0].rows;
    int64_t next[MAX_BUCKETS], places[BATCH];
    memcpy(next, starts, buckets * sizeof *next);
    for (; begin < end; begin += BATCH) {
        int64_t count = end - begin < BATCH ? end - begin : BATCH;
        FOR_EACH_WORD(keys + begin, count, places[i] = next[prefix_of(word, lowest, shift)]++)
        for (int64_t column = 0; column < columns; column++) {
            const char *source = from[column].rows + begin * from[column].row_bytes;
            char *target = to[column].rows;
            /* There are far more streams than the hardware prefetcher follows. */
            WITH_ROW_SIZE(from[column].row_bytes, FOR_EACH_WORD(places, count,
                __builtin_prefetch(target + word * size + 64, 1);
                memcpy(target + word * size, source + i * size, size)))
        }
    }
    return 0;
}

/* A tag stands for a row while its bucket is sorted: a prefix of the key above the row number. */
typedef uint64_t Tag;

static inline uint32_t row_of(Tag tag) { return (uint32_t)tag; }

static void insertion_sort(const int64_t *keys, Tag *tags, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        Tag tag = tags[i];
        int64_t at = i;
        for (; at > 0 && keys[row_of(tags[at - 1])] > keys[row_of(tag)]; at--)
            tags[at] = tags[at - 1];
        tags[at] = tag;
    }
}

static void sort_by_digit(const Tag *from, Tag *to, int64_t count, int shift, int bits) {
    uint32_t next[1 << DIGIT_BITS], mask = (1u << bits) - 1, total = 0;
    memset(next, 0, sizeof *next << bits);
    FOR_EACH_WORD(from, count, next[word >> shift & mask]++)
    for (uint32_t digit = 0; digit <= mask; digit++) {
        uint32_t size = next[digit];
        next[digit] = total;
        total += size;
    }
    uint64_t places[BATCH];
    for (int64_t begin = 0; begin < count; begin += BATCH) {
        int64_t some = count - begin < BATCH ? count - begin : BATCH;
        FOR_EACH_WORD(from + begin, some, places[i] = next[word >> shift & mask]++)
        FOR_EACH_WORD(places, some, to[word] = from[begin + i])
    }
}

/* Sorts by the keys' leading one or two digits, and then each group that those leave tied.
   Random 64-bit keys thus cost two passes, not six. */
static void sort_tags(const int64_t *keys, Tag *tags, Tag *spare, int64_t count, int64_t lowest,
                      int64_t highest) {
    int key_bits = bit_length((uint64_t)highest - (uint64_t)lowest);
    int digit_bits = bit_length(count) < DIGIT_BITS ? bit_length(count) : DIGIT_BITS;
    int bits = key_bits < 2 * digit_bits ? key_bits : 2 * digit_bits, shift = key_bits - bits;

    Tag *prefixed = bits <= digit_bits ? spare : tags;
    for (int64_t i = 0; i < count; i++)
        prefixed[i] = prefix_of(keys[row_of(tags[i])], lowest, shift) << 32 | row_of(tags[i]);
    int low_bits = prefixed == tags ? bits / 2 : 0;
    if (low_bits) sort_by_digit(tags, spare, count, 32, low_bits);
    sort_by_digit(spare, tags, count, 32 + low_bits, bits - low_bits);

    for (int64_t begin = 0, end; shift && begin < count; begin = end) {
        lowest = highest = keys[row_of(tags[begin])];
        for (end = begin + 1; end < count && tags[end] >> 32 == tags[begin] >> 32; end++) {
            int64_t key = keys[row_of(tags[end])];
            lowest = key < lowest ? key : lowest;
            highest = key > highest ? key : highest;
        }
        if (lowest == highest) continue;
        if (end - begin <= FEW_ROWS) insertion_sort(keys, tags + begin, end - begin);
        else sort_tags(keys, tags + begin, spare, end - begin, lowest, highest);
    }
}

/* Sorts the rows between each two `bounds` from one table into the other. It skips a bucket of
   more than `limit` rows; `tags` has room for twice that many. */
int64_t sort_buckets(const Column *from, const Column *to, int64_t columns, const int64_t *bounds,
                     int64_t buckets, Tag *tags, int64_t limit) {
    for (int64_t bucket = 0; bucket < buckets; bucket++) {
        int64_t begin = bounds[bucket], count = bounds[bucket + 1] - begin, range[2];
        if (count == 0 || count > limit) continue;
        const int64_t *keys = (const int64_t *)from[0].rows + begin;
        for (int64_t i = 0; i < count; i++) tags[i] = i;
        if (!survey(keys, count, range))
            sort_tags(keys, tags, tags + count, count, range[0], range[1]);
        for (int64_t column = 0; column < columns; column++) {
            const char *source = from[column].rows + begin * from[column].row_bytes;
            char *target = to[column].rows + begin * to[column].row_bytes;
            WITH_ROW_SIZE(from[column].row_bytes, for (int64_t i = 0; i < count; i++)
                memcpy(target + i * size, source + row_of(tags[i]) * size, size))
        }
    }
    return 0;
}
