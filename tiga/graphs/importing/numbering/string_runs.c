/* Merging sorted runs of strings, with a heap of each run's next string. */

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    int32_t begin, end;
} Span;

typedef struct {
    uint64_t key; /* eight bytes of the string, from the first in which any two strings differ */
    int32_t at, end; /* the places of the string, and of the end of its run */
} Head;

typedef struct {
    const uint8_t *text;
    const Span *spans;
} Strings;

static inline int compare(Strings all, int32_t first, int32_t second) {
    Span a = all.spans[first], b = all.spans[second];
    int32_t length = a.end - a.begin, other = b.end - b.begin;
    int order = memcmp(all.text + a.begin, all.text + b.begin, length < other ? length : other);
    return order ? order : length - other;
}

static inline Head head_of(Strings all, int32_t at, int32_t end, int32_t shared) {
    Span span = all.spans[at];
    uint64_t key = 0;
    for (int32_t i = span.begin + shared; i < span.begin + shared + 8; i++)
        key = key << 8 | (i < span.end ? all.text[i] : 0);
    return (Head){key, at, end};
}

static inline bool precedes(Strings all, Head a, Head b) {
    return __builtin_expect(a.key != b.key, 1) ? a.key < b.key : compare(all, a.at, b.at) < 0;
}

static inline void sift_down(Strings all, Head *heap, int64_t size, int64_t at, Head head) {
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {
        if (child + 1 < size) child += precedes(all, heap[child + 1], heap[child]);
        if (!precedes(all, heap[child], head)) break;
        heap[at] = heap[child];
    }
    heap[at] = head;
}

/* The length of the prefix that all strings have: that of the ends of the runs. */
static int32_t shared_prefix(Strings all, const int64_t *bounds, int64_t runs) {
    const uint8_t *model = all.text + all.spans[0].begin;
    int32_t shared = all.spans[0].end - all.spans[0].begin;
    for (int64_t i = 0; i < 2 * runs; i++) {
        Span span = all.spans[i % 2 ? bounds[i / 2 + 1] - 1 : bounds[i / 2]];
        int32_t same = 0;
        while (same < shared && span.begin + same < span.end && all.text[span.begin + same] == model[same])
            same++;
        shared = same;
    }
    return shared;
}

/* Run r is the strings from bounds[r] to bounds[r + 1], and is not empty. Stores each string's rank
   among the distinct ones, and the spans of those in order. Returns how many they are. */
int64_t merge(const uint8_t *text, const Span *spans, const int64_t *bounds, int64_t runs, Head *heap,
              int64_t *ranks, Span *distinct) {
    Strings all = {text, spans};
    int32_t shared = shared_prefix(all, bounds, runs);
    for (int64_t run = runs - 1; run >= 0; run--)
        sift_down(all, heap, runs, run, head_of(all, bounds[run], bounds[run + 1], shared));
    int64_t count = 0;
    for (Head last = {0}; runs;) {
        Head head = heap[0];
        if (!count || precedes(all, last, head)) distinct[count++] = spans[head.at];
        ranks[head.at] = count - 1;
        last = head;
        Head next = head.at + 1 < head.end ? head_of(all, head.at + 1, head.end, shared) : heap[--runs];
        sift_down(all, heap, runs, 0, next);
    }
    return count;
}
