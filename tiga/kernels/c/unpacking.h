/* Packed entries: those of cached tiles, delta-coded in frames that unpack independently.

   An entry is stored as its difference from the one before. Within a tile the rows ascend, so a
   difference is small once BIAS has made up for a column that goes down. It is taken modulo the
   power of two above the frame's entries, which also keeps it small where the rows start again.

   A frame is cut into groups, whose differences are dealt out to sixteen lanes. A lane's eight lie
   end to end in `width` words, so each has 4 * width bits. A group has the least width that will
   do, and holds the first word of every lane, then the second, and so on.

   `unpacked` in oracle.py says the same in NumPy. */

typedef __UINT8_TYPE__ u8;
typedef __UINT32_TYPE__ u32;
typedef __INT64_TYPE__ i64;

enum { FRAME = 2048, LANES = 16, GROUP = 8 * LANES, BIAS = 1 << 12, LEAST_WIDTH = 4 };

typedef struct __attribute__((may_alias)) {
  u32 first; /* stands for the entry before it too */
  u32 mask;  /* the modulus, less one */
  u8 widths[FRAME / GROUP];
  u32 words[];
} frame_t;

#ifdef __AVX512F__
#define VECTOR 16
#define EACH(f, x) EIGHT(f, x, 0), EIGHT(f, x, 8)
#else
#define VECTOR 8
#define EACH(f, x) EIGHT(f, x, 0)
#endif
#define EIGHT(f, x, i) \
  f(i, x), f(i + 1, x), f(i + 2, x), f(i + 3, x), f(i + 4, x), f(i + 5, x), f(i + 6, x), f(i + 7, x)

typedef u32 vector __attribute__((vector_size(4 * VECTOR), aligned(4), may_alias));

/* Element `i` of the result is element `f(i, x)` of `v`. Before its first there are zeros. */
#ifdef __clang__
#define SHUFFLE(v, f, x) __builtin_shufflevector((vector){0}, v, EACH(VECTOR + f, x))
#else
#define SHUFFLE(v, f, x) __builtin_shuffle((vector){0}, v, (vector){EACH(VECTOR + f, x)})
#endif
#define EARLIER(i, distance) (i - distance)
#define ALWAYS(i, place) (place)
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

/* With a constant width, every shift is one too. */
#define WITH_CONSTANT_WIDTH(width, function, ...) \
  switch (width) {                                \
    case 4: function(4, __VA_ARGS__); break;      \
    case 5: function(5, __VA_ARGS__); break;      \
    case 6: function(6, __VA_ARGS__); break;      \
    case 7: function(7, __VA_ARGS__); break;      \
    default: function(8, __VA_ARGS__);            \
  }

/* Each element of `last` has the sum before the group, and gets the group's last. */
static inline __attribute__((always_inline)) void unpack_group(int width, const u32 *words,
                                                               u32 mask, vector *last,
                                                               u32 *entries) {
  UNROLLED for (int i = 0; i < GROUP; i += VECTOR) {
    int bits = 4 * width, start = i / LANES * bits, skip = start % 32;
    const u32 *word = words + start / 32 * LANES + i % LANES;
    vector sums = *(const vector *)word >> skip;
    if (skip + bits > 32) sums |= *(const vector *)(word + LANES) << (32 - skip);
    sums = (sums & (~0u >> (32 - bits))) - BIAS;
    sums += SHUFFLE(sums, EARLIER, 1);
    sums += SHUFFLE(sums, EARLIER, 2);
    sums += SHUFFLE(sums, EARLIER, 4);
    if (VECTOR > 8) sums += SHUFFLE(sums, EARLIER, 8);
    *(vector *)(entries + i) = (*last + sums) & mask;
    *last += SHUFFLE(sums, ALWAYS, VECTOR - 1);
  }
}

static __attribute__((noinline, unused)) void unpack_frame(const u8 *restrict packed,
                                                           u32 *restrict entries) {
  const frame_t *frame = (const frame_t *)packed;
  const u32 *words = frame->words;
  vector last = (vector){0} + frame->first;
  u32 mask = frame->mask;
  for (int group = 0; group < FRAME / GROUP; words += LANES * frame->widths[group++])
    WITH_CONSTANT_WIDTH(frame->widths[group], unpack_group, words, mask, &last,
                        entries + group * GROUP)
}
