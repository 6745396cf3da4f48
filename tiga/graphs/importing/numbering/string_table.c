/* Numbering distinct byte strings, sorting them, and dealing them into buckets. */

#include <stdint.h>
#include <string.h>

typedef struct {
    int32_t begin, end;
} Span;

/* ---- Numbering: a hash table with linear probing ---- */

typedef struct {
    uint32_t check; /* bits of the hash that the position does not use */
    uint32_t entry; /* the string's number plus one; zero in a free slot */
} Slot;

enum { LOOKAHEAD = 32 };

static inline uint64_t mix(uint64_t value) {
    __uint128_t product = (__uint128_t)value * 0x9E3779B97F4A7C15u;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t hash(const uint8_t *bytes, int32_t length, uint64_t seed) {
    uint64_t state = mix(seed + length), word = 0;
    if (length < 8) {
        for (int32_t i = 0; i < length; i++) word = word << 8 | bytes[i];
    } else {
        for (int32_t i = 0; i + 8 < length; i += 8) {
            memcpy(&word, bytes + i, 8);
            state = mix(state ^ word);
        }
        memcpy(&word, bytes + length - 8, 8);
    }
    return mix(mix(state ^ word));
}

/* Gives each string its number, adding those that are new: string n of the table is `held` from
   offsets[n] to offsets[n + 1]. Returns how many it numbered before the table was full. */
int64_t intern(const uint8_t *text, const Span *spans, int64_t count, int32_t *numbers, Slot *slots,
               int64_t slot_count, uint8_t *held, int64_t room, int32_t *offsets, int64_t *entries,
               uint64_t seed) {
    int64_t size = *entries;
    for (int64_t first = 0; first < count; first += LOOKAHEAD) {
        int group = count - first < LOOKAHEAD ? count - first : LOOKAHEAD;
        uint32_t checks[LOOKAHEAD], places[LOOKAHEAD];
        /* A look-up misses the cache three times. Take each miss for the whole group at once. */
        for (int i = 0; i < group; i++) {
            Span span = spans[first + i];
            uint64_t hashed = hash(text + span.begin, span.end - span.begin, seed);
            checks[i] = hashed;
            places[i] = (hashed >> 32) * slot_count >> 32;
            __builtin_prefetch(&slots[places[i]]);
        }
        for (int i = 0; i < group; i++) {
            while (slots[places[i]].entry && slots[places[i]].check != checks[i])
                if (++places[i] == slot_count) places[i] = 0;
            __builtin_prefetch(&offsets[slots[places[i]].entry]);
        }
        for (int i = 0; i < group; i++) __builtin_prefetch(held + offsets[slots[places[i]].entry]);

        for (int i = 0; i < group; i++) {
            const uint8_t *bytes = text + spans[first + i].begin;
            int32_t length = spans[first + i].end - spans[first + i].begin;
            Slot *slot = &slots[places[i]];
            while (slot->entry) {
                const int32_t *bounds = &offsets[slot->entry - 1];
                if (slot->check == checks[i] && bounds[1] - bounds[0] == length &&
                    memcmp(held + bounds[0], bytes, length) == 0)
                    break;
                if (++slot == slots + slot_count) slot = slots;
            }
            if (!slot->entry) {
                if (2 * size == slot_count || room - offsets[size] < length) return first + i;
                *entries = size + 1;
                memcpy(held + offsets[size], bytes, length);
                offsets[size + 1] = offsets[size] + length;
                *slot = (Slot){checks[i], ++size};
            }
            numbers[first + i] = slot->entry - 1;
        }
    }
    return count;
}

/* ---- Dealing: equal strings go to the same bucket, which is then numbered by itself ---- */

enum { MOST_BUCKETS = 256, SHORT = 16 };

/* Regroups the strings, which lie end to end, by their buckets. `bounds` gets where each bucket's
   strings and bytes begin. `text` has SHORT bytes to spare. */
int64_t deal(const uint8_t *text, const int32_t *lengths, int64_t count, int64_t buckets,
             uint64_t seed, uint8_t *bucket_of, uint8_t *dealt_text, int32_t *dealt_lengths,
             int64_t (*bounds)[2]) {
    int64_t next[MOST_BUCKETS][2] = {{0}};
    const uint8_t *bytes = text;
    for (int64_t i = 0; i < count; bytes += lengths[i++]) {
        uint8_t bucket = bucket_of[i] = (hash(bytes, lengths[i], seed) >> 32) * buckets >> 32;
        next[bucket][0]++;
        next[bucket][1] += lengths[i];
    }
    bounds[0][0] = bounds[0][1] = 0;
    for (int64_t bucket = 0; bucket < buckets; bucket++)
        for (int k = 0; k < 2; k++) {
            bounds[bucket + 1][k] = bounds[bucket][k] + next[bucket][k];
            next[bucket][k] = bounds[bucket][k];
        }
    for (int64_t i = 0; i < count; text += lengths[i++]) {
        int64_t *place = next[bucket_of[i]];
        if (lengths[i] <= SHORT && bounds[bucket_of[i] + 1][1] - place[1] >= SHORT)
            memcpy(dealt_text + place[1], text, SHORT);
        else
            memcpy(dealt_text + place[1], text, lengths[i]);
        dealt_lengths[place[0]++] = lengths[i];
        place[1] += lengths[i];
    }
    return 0;
}

/* The reverse, for the strings' rows. `next` says where each bucket goes on. */
int64_t collect(const uint8_t *bucket_of, int64_t count, int64_t *next, const void *dealt,
                int64_t is_wide, int64_t *rows) {
    for (int64_t i = 0; i < count; i++) {
        int64_t at = next[bucket_of[i]]++;
        rows[i] = is_wide ? ((const int64_t *)dealt)[at] : ((const int32_t *)dealt)[at];
    }
    return 0;
}

/* ---- Sorting: multikey quicksort (Bentley and Sedgewick), seven bytes at a time ---- */

typedef struct {
    uint64_t key;
    int64_t number;
} Item;

/* Items whose strings agree in their first `depth` bytes. `keyed` says that the keys are loaded. */
typedef struct {
    int64_t begin, end, depth, keyed;
} Range;

enum { KEY_BYTES = 7, FEW_ITEMS = 8, WORK_PER_CALL = 1 << 23 };

/* The next seven bytes, then how many were left: a string sorts before its extensions. */
static inline uint64_t key_of(const uint8_t *bytes, int64_t length) {
    uint64_t key = 0;
    if (length > KEY_BYTES) {
        memcpy(&key, bytes, 8);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
        key = __builtin_bswap64(key);
#endif
        return key >> 8 << 8 | (KEY_BYTES + 1);
    }
    for (int i = 0; i < KEY_BYTES; i++) key = key << 8 | (i < length ? bytes[i] : 0);
    return key << 8 | length;
}

/* Moves the items with keys below `bound` to the front, without a branch to mispredict. */
static inline int64_t partition(Item *items, int64_t begin, int64_t end, uint64_t bound) {
    for (int64_t i = begin; i < end; i++) {
        Item item = items[i];
        items[i] = items[begin];
        items[begin] = item;
        begin += item.key < bound;
    }
    return begin;
}

/* Sorts a few items by key, and pushes each group of ties. */
static Range *sort_few(Item *items, Range range, Range *top) {
    for (int64_t i = range.begin + 1; i < range.end; i++) {
        Item item = items[i];
        int64_t at = i;
        for (; at > range.begin && items[at - 1].key > item.key; at--) items[at] = items[at - 1];
        items[at] = item;
    }
    for (int64_t begin = range.begin, end; begin < range.end; begin = end) {
        for (end = begin + 1; end < range.end && items[end].key == items[begin].key;) end++;
        if (end - begin > 1) *top++ = (Range){begin, end, range.depth + KEY_BYTES, 0};
    }
    return top;
}

/* Splits around a random key. The largest part is pushed first, so the stack stays logarithmic. */
static Range *split(Item *items, Range range, Range *top, uint64_t random) {
    uint64_t pivot = items[range.begin + random % (range.end - range.begin)].key;
    int64_t same = range.begin;
    while (same < range.end && items[same].key == pivot) same++;
    if (same == range.end) { /* a common prefix, as URLs have */
        *top++ = (Range){range.begin, range.end, range.depth + KEY_BYTES, 0};
        return top;
    }
    int64_t low = partition(items, range.begin, range.end, pivot);
    int64_t high = partition(items, low, range.end, pivot + 1);
    Range parts[] = {
        {range.begin, low, range.depth, 1},
        {low, high, range.depth + KEY_BYTES, 0},
        {high, range.end, range.depth, 1},
    };
    int largest = 0;
    for (int i = 1; i < 3; i++)
        if (parts[i].end - parts[i].begin > parts[largest].end - parts[largest].begin) largest = i;
    for (int i = 0; i < 3; i++) {
        Range part = parts[(largest + i) % 3];
        if (part.end - part.begin > 1) *top++ = part;
    }
    return top;
}

/* Works for a moment on the `height` ranges in `stack`, whose strings are distinct.
   Returns the new height, which is zero once all is sorted. */
int64_t sort_some(const uint8_t *held, const int32_t *offsets, Item *items, Range *stack,
                  int64_t height, uint64_t seed) {
    Range *top = stack + height;
    for (int64_t work = 0; top > stack && work < WORK_PER_CALL;) {
        Range range = *--top;
        for (int64_t i = range.begin; !range.keyed && i < range.end; i++) {
            if (range.depth == 0) items[i].number = i;
            else if (i + LOOKAHEAD < range.end) {
                __builtin_prefetch(&offsets[items[i + LOOKAHEAD].number]);
                __builtin_prefetch(held + offsets[items[i + LOOKAHEAD / 2].number] + range.depth);
            }
            const int32_t *bounds = &offsets[items[i].number];
            int64_t from = bounds[0] + range.depth;
            items[i].key = key_of(held + from, bounds[1] - from);
        }
        work += range.end - range.begin;
        top = range.end - range.begin <= FEW_ITEMS ? sort_few(items, range, top)
                                                   : split(items, range, top, mix(seed + work));
    }
    return top - stack;
}
