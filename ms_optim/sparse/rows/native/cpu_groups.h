// Groups a batch by row.
#include <stdlib.h>

// The positions that name one row, as a linked list.
struct Repeats {
  const float* gradients;
  const int32_t* next;
  int64_t width;
  int32_t first;

  DEVICE int32_t after(int32_t position) const { return next[position]; }
  DEVICE V at(int32_t position, int64_t i, int n) const {
    return load(gradients + position * width + i, n);
  }
  // The list has them all.
  DEVICE Parts<Doubles> unlisted(int64_t, int) const { return {}; }
  DEVICE double unlisted_squares() const { return 0; }
};

// Fills in `next` and each row's first position, and gives the number of distinct rows.
static int64_t group(const Batch& batch, int32_t* next, int32_t* firsts, int32_t* buckets, int bits) {
  memset(buckets, 0xFF, sizeof(int32_t) << bits);
  int64_t distinct = 0, mask = ((int64_t)1 << bits) - 1;
  for (int32_t position = 0; position < batch.count; position++) {
    int64_t id = batch.id(position), bucket = first_bucket(id, bits);
    while (buckets[bucket] != NONE && batch.id(buckets[bucket]) != id) bucket = (bucket + 1) & mask;
    int32_t last = buckets[bucket];
    (last == NONE ? firsts[distinct++] : next[last]) = position;
    next[position] = NONE;
    buckets[bucket] = position;
  }
  return distinct;
}
