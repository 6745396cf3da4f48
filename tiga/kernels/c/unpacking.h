/* Packed entries: those of cached tiles, delta-coded in frames that unpack independently.

   An entry is stored as its difference from the one before, modulo 2^32. Within a tile the rows
   ascend, so nearly every difference fits in three bytes once BIAS has made up for a column that
   goes down. A frame is cut into eight runs, which are added up side by side in the lanes of a
   vector. It holds

     the first entry of each run;
     three bytes of each difference: four of them fill three words, which lie in their run's lane;
     a patch for each fourth byte that is not zero: its place in the frame, and the byte.

   A frame that would need many patches holds the plain entries instead, as its length tells.
   `unpacked` in oracle.py says the same in NumPy. */

typedef __UINT8_TYPE__ u8;
typedef __UINT32_TYPE__ u32;
typedef __INT64_TYPE__ i64;
typedef u32 lanes __attribute__((vector_size(32), aligned(1), may_alias));

enum { FRAME = 2048, RUNS = 8, RUN = FRAME / RUNS, BIAS = 1 << 12, LOW_BYTES = 0xffffff };

typedef struct __attribute__((packed, may_alias)) {
  __UINT16_TYPE__ place;
  u8 byte;
} patch_t;

typedef struct __attribute__((may_alias)) {
  lanes firsts, words[RUN / 4][3];
  patch_t patches[];
} frame_t;

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#endif

/* Of four vectors, as two matrices of 4 by 4: one in their low lanes, one in their high lanes. */
static inline void transpose_halves(lanes *v) {
  lanes a = SHUFFLE(v[0], v[1], 0, 8, 1, 9, 4, 12, 5, 13);
  lanes b = SHUFFLE(v[2], v[3], 0, 8, 1, 9, 4, 12, 5, 13);
  lanes c = SHUFFLE(v[0], v[1], 2, 10, 3, 11, 6, 14, 7, 15);
  lanes d = SHUFFLE(v[2], v[3], 2, 10, 3, 11, 6, 14, 7, 15);
  v[0] = SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
  v[1] = SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
  v[2] = SHUFFLE(c, d, 0, 1, 8, 9, 4, 5, 12, 13);
  v[3] = SHUFFLE(c, d, 2, 3, 10, 11, 6, 7, 14, 15);
}

static inline void add_up_runs(const frame_t *restrict frame, u32 *restrict entries) {
  lanes last = frame->firsts;
  for (int at = 0; at < RUN; at += 8) {
    lanes sums[2][4];
    for (int half = 0; half < 2; half++) {
      const lanes *word = frame->words[at / 4 + half];
      sums[half][0] = last += (word[0] & LOW_BYTES) - BIAS;
      sums[half][1] = last += ((word[0] >> 24 | word[1] << 8) & LOW_BYTES) - BIAS;
      sums[half][2] = last += ((word[1] >> 16 | word[2] << 16) & LOW_BYTES) - BIAS;
      sums[half][3] = last += (word[2] >> 8) - BIAS;
      transpose_halves(sums[half]);
    }
    for (int run = 0; run < 4; run++) {
      lanes early = sums[0][run], late = sums[1][run];
      *(lanes *)&entries[run * RUN + at] = SHUFFLE(early, late, 0, 1, 2, 3, 8, 9, 10, 11);
      *(lanes *)&entries[(run + 4) * RUN + at] = SHUFFLE(early, late, 4, 5, 6, 7, 12, 13, 14, 15);
    }
  }
}

/* `span` has where the frame starts in `packed`, and where it ends. */
static __attribute__((noinline, unused)) void unpack_frame(const u8 *restrict packed,
                                                           const i64 *span, u32 *restrict entries) {
  const frame_t *frame = (const frame_t *)(packed + span[0]);
  if (span[1] - span[0] == FRAME * sizeof *entries) {
    __builtin_memcpy(entries, packed + span[0], FRAME * sizeof *entries);
    return;
  }
  add_up_runs(frame, entries);
  for (const patch_t *patch = frame->patches; (const u8 *)patch < packed + span[1]; patch++)
    for (int i = patch->place, end = (i / RUN + 1) * RUN; i < end; i++)
      entries[i] += (u32)patch->byte << 24;
}
