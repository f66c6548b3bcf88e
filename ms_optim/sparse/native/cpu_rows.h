// Groups a batch by row, then shares the distinct rows among the pool.
constexpr int64_t ROWS_AHEAD = 8;  // Enough to hide a trip to memory.
constexpr int64_t CACHE_LINE = 64, MOST_PREFETCHED = 512;  // Then the processor sees the pattern.

#define ROW(i, n) [&](int64_t i, int n) __attribute__((always_inline))

template <class Body> DEVICE void for_row(int64_t width, Body body) {
  int64_t i = 0;
  for (; i + LANES <= width; i += LANES) body(i, LANES);
  if (i < width) body(i, (int)((width - i) % LANES));
}

DEVICE double row_total(const Sum& sum) { return sum.own(); }
DEVICE bool writes_row_values() { return true; }

template <class T> DEVICE void prefetch(const T* from, int64_t count) {
  int64_t bytes = count * (int64_t)sizeof(T);
  if (bytes > MOST_PREFETCHED) bytes = MOST_PREFETCHED;
  for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((const char*)from + at, 1);
  __builtin_prefetch((const char*)from + bytes - 1, 1);
}

struct Grouped {
  Table table;
  Batch batch;
  int32_t *next, *firsts;
  double S[STEP_VALUES + 1];
};

// Fills in `next` and `firsts`, and gives the number of distinct rows.
static int64_t group(Grouped& work, int32_t* buckets, int bits) {
  const Batch& batch = work.batch;
  memset(buckets, 0xFF, sizeof(int32_t) << bits);
  int64_t distinct = 0, mask = ((int64_t)1 << bits) - 1;
  for (int32_t position = 0; position < batch.count; position++) {
    int64_t id = batch.id(position), bucket = first_bucket(id, bits);
    while (buckets[bucket] != NONE && batch.id(buckets[bucket]) != id) bucket = (bucket + 1) & mask;
    int32_t last = buckets[bucket];
    (last == NONE ? work.firsts[distinct++] : work.next[last]) = position;
    work.next[position] = NONE;
    buckets[bucket] = position;
  }
  return distinct;
}

// `work` is a copy, which no store to a row can alias.
static void update_rows(const Grouped work, int64_t begin, int64_t end) {
  for (int64_t k = begin - ROWS_AHEAD; k < end; k++) {
    if (k + ROWS_AHEAD < end) prefetch_row(work.table, work.batch.id(work.firsts[k + ROWS_AHEAD]));
    if (k < begin) continue;
    Repeats repeats = {work.batch.gradients, work.next, work.table.width, work.firsts[k]};
    update_row(work.table, work.S, work.batch.id(repeats.first), repeats);
  }
}

static int update(const Table& table, void* const* inputs, Batch batch, void*) {
  int bits = bucket_bits(batch.count);
  int32_t* scratch = (int32_t*)malloc((2 * batch.count + ((int64_t)1 << bits)) * sizeof(int32_t));
  if (!scratch) return OUT_OF_MEMORY;
  Grouped work = {table, batch, scratch, scratch + batch.count, {}};
  double values[INPUTS + 1];
  for (int i = 0; i < INPUTS; i++) values[i] = *(const double*)inputs[i];
  compute_step(values, work.S);

  int64_t rows = group(work, scratch + 2 * batch.count, bits);
  int64_t useful = batch.count * table.width / ELEMENTS_PER_THREAD;
  int64_t grain = useful > 1 && threads > 1 ? rows / (8 * threads) + 1 : rows;
  in_parallel(rows, grain, useful, [&](int64_t begin, int64_t end) { update_rows(work, begin, end); });
  free(scratch);
  return DONE;
}

static int read_batch(const void* from, Batch* batch, void*) {
  memcpy(batch, from, sizeof *batch);
  return DONE;
}
