/* Packing the entries of cached tiles, and counting the sources of packed ones.
   The header describes the format. */

#include "tiga/kernels/c/unpacking.h"

enum { MOST_PATCHES = FRAME / 16 }; /* applying more would take longer than reading the bytes */
enum { GROUP = 32 };                /* differences that are searched together for a fourth byte */

static patch_t *write_patches(const u32 *differences, patch_t *patch) {
  for (int first = 0; first < FRAME; first += GROUP) {
    u32 any = 0;
    for (int i = first; i < first + GROUP; i++) any |= differences[i];
    for (int i = first; any > LOW_BYTES && i < first + GROUP; i++)
      if (differences[i] > LOW_BYTES) *patch++ = (patch_t){i, differences[i] >> 24};
  }
  return patch;
}

static void write_words(const u32 *differences, frame_t *frame) {
  for (int at = 0; at < RUN; at += 8) {
    lanes each[2][4];
    for (int run = 0; run < 4; run++) {
      lanes low = *(const lanes *)&differences[run * RUN + at] & LOW_BYTES;
      lanes high = *(const lanes *)&differences[(run + 4) * RUN + at] & LOW_BYTES;
      each[0][run] = SHUFFLE(low, high, 0, 1, 2, 3, 8, 9, 10, 11);
      each[1][run] = SHUFFLE(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
    }
    for (int half = 0; half < 2; half++) {
      lanes *word = frame->words[at / 4 + half], *four = each[half];
      transpose_halves(four);
      word[0] = four[0] | four[1] << 24;
      word[1] = four[1] >> 8 | four[2] << 16;
      word[2] = four[2] >> 16 | four[3] << 8;
    }
  }
}

/* Returns where the frame ends. It may overwrite its own entries. */
static u8 *pack_frame(const u32 *entries, u8 *out) {
  u32 differences[FRAME], patches = 0;
  lanes firsts = {0};
  for (int i = 1; i < FRAME; i++) differences[i] = entries[i] - entries[i - 1] + BIAS;
  for (int run = 0; run < RUNS; run++) {
    firsts[run] = entries[run * RUN];
    differences[run * RUN] = BIAS;
  }
  for (int i = 0; i < FRAME; i++) patches += differences[i] > LOW_BYTES;
  if (patches > MOST_PATCHES) {
    __builtin_memmove(out, entries, sizeof differences);
    return out + sizeof differences;
  }
  frame_t *frame = (frame_t *)out;
  frame->firsts = firsts;
  write_words(differences, frame);
  return (u8 *)write_patches(differences, frame->patches);
}

/* Packs `count` frames of entries in place. `frames` gets where each starts, and the last ends. */
i64 pack(u32 *entries, i64 count, i64 *frames) {
  u8 *packed = (u8 *)entries;
  frames[0] = 0;
  for (i64 frame = 0; frame < count; frame++)
    frames[frame + 1] = pack_frame(entries + frame * FRAME, packed + frames[frame]) - packed;
  return frames[count];
}

/* Adds each entry of some tiles to the count of its source. */
i64 count_sources(const u8 *packed, const i64 *frames, const i64 *bounds, i64 tiles, i64 shift,
                  i64 *restrict counts) {
  u32 entries[FRAME], mask = ((u32)1 << shift) - 1;
  i64 unpacked = -1;
  for (i64 tile = 0; tile < tiles; tile++) {
    i64 *block = counts + (tile << shift), first = bounds[tile], last = bounds[tile + 1];
    /* Each entry prefetches its part of the next block's counts. */
    i64 sweep = (mask / (last - first + 1) + 1) * sizeof *counts;
    __UINTPTR_TYPE__ ahead = (__UINTPTR_TYPE__)block + (mask + 1) * sizeof *counts;
    while (first < last) {
      i64 frame = first / FRAME, top = frame * FRAME, stop = last < top + FRAME ? last : top + FRAME;
      if (frame != unpacked) unpack_frame(packed, frames + (unpacked = frame), entries);
      for (; first < stop; first++, ahead += sweep) {
        __builtin_prefetch((const void *)ahead, 1, 2);
        block[entries[first - top] & mask]++;
      }
    }
  }
  return 0;
}
