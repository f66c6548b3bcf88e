// A batch that is grouped by row, and a warp for each distinct row. grouping.py lays it out.
DEVICE int64_t thread_number() { return (int64_t)blockIdx.x * THREADS + threadIdx.x; }
DEVICE int64_t thread_count() { return (int64_t)gridDim.x * THREADS; }

struct Entry {
  int64_t id;
  const float* gradient;
  float scale;
  int32_t next;

  DEVICE V at(int64_t i, int n) const { return op_mul(load(gradient + i, n), spread(scale)); }
};

// Each hop along a list waits for memory, so a row lists only MOST_LISTED of its positions. The
// others are its surplus. Each of those has a warp, which adds it to the row's tally: a sum for each
// column, and then the sum of all squares.
struct Repeats {
  const Entry* entries;
  int64_t width;
  int32_t first;
  const double* tally;  // Null without a surplus.

  DEVICE int32_t after(int32_t position) const { return entries[position].next; }
  DEVICE V at(int32_t position, int64_t i, int n) const { return entries[position].at(i, n); }
  DEVICE Parts<Doubles> unlisted(int64_t i, int n) const {
    EACH_PART(Parts<Doubles>, tally && k < n ? tally[i + k] : 0);
  }
  DEVICE double unlisted_squares() const { return tally ? tally[width] : 0; }
};

// One row's. All zeros is an empty one.
struct Bucket {
  int32_t head;     // One more than the first position in its list.
  int32_t repeats;  // Of its positions, all but one.
  int32_t tally;    // One more than its tally's number, or 0 without a surplus.
};

struct Groups {
  struct Totals {
    int32_t distinct, surplus, tallies;
  }* totals;
  Bucket* buckets;
  double* tallies;
  int32_t* used;  // The buckets that hold a row.
  struct Surplus {
    int32_t position, bucket;
  }* surplus;
  Entry* entries;
  int64_t bits, width;

  DEVICE double* tally_of(const Bucket& row) const {
    return row.tally ? tallies + (row.tally - 1) * (width + 1) : nullptr;
  }

  template <class Body> DEVICE void for_rows(Body body) const {
    for (int64_t k = thread_number() / WARP; k < totals->distinct; k += thread_count() / WARP) {
      Bucket row = buckets[used[k]];
      Repeats repeats = {entries, width, row.head - 1, tally_of(row)};
      body(entries[repeats.first].id, repeats);
    }
  }
};
