/* Byte strings in bulk. */

#include <stdint.h>
#include <string.h>

typedef struct {
    int32_t begin, end;
} Span;

enum { SHORT = 16, LONGEST_INTEGER = 20 };

/* Copies the strings end to end, each after `prefix`. `size` and `room` are those of the texts. */
int64_t join(const uint8_t *text, int64_t size, const Span *spans, int64_t count,
             const uint8_t *prefix, int64_t prefix_length, uint8_t *out, int64_t room) {
    const uint8_t *end = out + room;
    for (int64_t i = 0; i < count; i++) {
        int64_t begin = spans[i].begin, length = spans[i].end - begin;
        if (prefix_length) memcpy(out, prefix, prefix_length);
        out += prefix_length;
        if (!length) continue;
        /* A copy of a fixed size is one move, and the next string overwrites the excess. */
        if (length <= SHORT && size - begin >= SHORT && end - out >= SHORT)
            memcpy(out, text + begin, SHORT);
        else
            memcpy(out, text + begin, length);
        out += length;
    }
    return 0;
}

int64_t spans_of(const int32_t *lengths, int64_t count, Span *spans) {
    int32_t at = 0;
    for (int64_t i = 0; i < count; at += lengths[i++]) spans[i] = (Span){at, at + lengths[i]};
    return 0;
}

/* Writes each integer in decimal at the end of its LONGEST_INTEGER bytes of `out`. */
int64_t spell(const int64_t *values, int64_t count, int64_t is_signed, uint8_t *out, Span *spans) {
    for (int64_t i = 0; i < count; i++) {
        int negative = is_signed && values[i] < 0;
        uint64_t rest = negative ? -(uint64_t)values[i] : (uint64_t)values[i];
        int32_t at = spans[i].end = (i + 1) * LONGEST_INTEGER;
        do out[--at] = '0' + rest % 10;
        while (rest /= 10);
        if (negative) out[--at] = '-';
        spans[i].begin = at;
    }
    return 0;
}

/* Stores for each string which of the few `words` it is, counting from one, or else zero.
   No word is empty. Returns how many strings are one of them. */
int64_t find(const uint8_t *text, const Span *spans, int64_t count, const uint8_t *word_text,
             const Span *words, int64_t word_count, uint8_t *found) {
    uint64_t lengths[256] = {0}; /* by first byte, a bit for each length modulo 64 */
    for (int64_t w = 0; w < word_count; w++)
        lengths[word_text[words[w].begin]] |= 1ull << (words[w].end - words[w].begin) % 64;
    int64_t hits = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t length = spans[i].end - spans[i].begin;
        found[i] = 0;
        if (!length || !(lengths[text[spans[i].begin]] >> length % 64 & 1)) continue;
        for (int64_t w = 0; w < word_count; w++)
            if (words[w].end - words[w].begin == length &&
                !memcmp(text + spans[i].begin, word_text + words[w].begin, length))
                found[i] = w + 1;
        hits += found[i] != 0;
    }
    return hits;
}
