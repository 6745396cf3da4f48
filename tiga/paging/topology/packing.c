/* Packing the entries of cached tiles, and counting the sources of packed ones.
   The header describes the format. */

#include "tiga/kernels/c/unpacking.h"

static inline void pack_group(int width, const u32 *differences, u32 *words) {
  UNROLLED for (int i = 0; i < GROUP; i += VECTOR) {
    int bits = 4 * width, start = i / LANES * bits, skip = start % 32;
    u32 *word = words + start / 32 * LANES + i % LANES;
    vector values = *(const vector *)(differences + i);
    if (skip) *(vector *)word |= values << skip;
    else *(vector *)word = values;
    if (skip + bits > 32) *(vector *)(word + LANES) = values >> (32 - skip);
  }
}

static int width_for(const u32 *differences) {
  u32 any = 1u << (4 * LEAST_WIDTH - 1);
  for (int i = 0; i < GROUP; i++) any |= differences[i];
  return 8 - __builtin_clz(any) / 4;
}

/* Returns where the frame ends. */
static u8 *pack_frame(const u32 *restrict entries, u8 *restrict packed) {
  frame_t *frame = (frame_t *)packed;
  u32 differences[FRAME], *words = frame->words, any = 1;
  for (int i = 0; i < FRAME; i++) any |= entries[i];
  u32 mask = ~0u >> __builtin_clz(any);
  frame->first = entries[0], frame->mask = mask, differences[0] = BIAS;
  for (int i = 1; i < FRAME; i++) differences[i] = (entries[i] - entries[i - 1] + BIAS) & mask;
  for (int group = 0; group < FRAME / GROUP; words += LANES * frame->widths[group++]) {
    frame->widths[group] = width_for(differences + group * GROUP);
    WITH_CONSTANT_WIDTH(frame->widths[group], pack_group, differences + group * GROUP, words)
  }
  return (u8 *)words;
}

/* Packs `count` frames of entries. `frames` gets where each starts, and the last ends. */
i64 pack(const u32 *entries, i64 count, u8 *packed, i64 *frames) {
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
      if (frame != unpacked) unpack_frame(packed + frames[unpacked = frame], entries);
      for (; first < stop; first++, ahead += sweep) {
        __builtin_prefetch((const void *)ahead, 1, 2);
        block[entries[first - top] & mask]++;
      }
    }
  }
  return 0;
}
