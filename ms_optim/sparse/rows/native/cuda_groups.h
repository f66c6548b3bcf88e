// A batch that is grouped by row, and a warp for each distinct row. grouping.py lays it out.
DEVICE int64_t thread_number() { return (int64_t)blockIdx.x * THREADS + threadIdx.x; }
DEVICE int64_t thread_count() { return (int64_t)gridDim.x * THREADS; }

struct Entry {
  int64_t id;
  const float* gradient;
  float scale;
  int32_t next;
};

// The positions that name one row, as a linked list.
struct Repeats {
  const Entry* entries;
  int64_t width;
  int32_t first;

  DEVICE int32_t after(int32_t position) const { return entries[position].next; }
  DEVICE V at(int32_t position, int64_t i, int n) const {
    return op_mul(load(entries[position].gradient + i, n), spread(entries[position].scale));
  }
};

struct Groups {
  struct Totals {
    int32_t distinct;
  }* totals;
  int32_t* buckets;  // One more than the first position of a row, or 0.
  int32_t* used;     // The buckets that hold a row.
  Entry* entries;
  int64_t bits, width;

  template <class Body> DEVICE void for_rows(Body body) const {
    for (int64_t k = thread_number() / WARP; k < totals->distinct; k += thread_count() / WARP) {
      Repeats repeats = {entries, width, buckets[used[k]] - 1};
      body(entries[repeats.first].id, repeats);
    }
  }
};
