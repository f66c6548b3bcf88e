// Shares a batch's distinct rows among the pool. kernel.py mirrors `Status`.
enum Status { DONE, OUT_OF_RANGE = -1, OUT_OF_MEMORY = -2 };
// Rows are asked for in a burst, so that their page-table walks overlap. Spread among the
// arithmetic, the walks of a large table take turns.
constexpr int64_t ROWS_PER_BURST = 64;
constexpr int64_t CACHE_LINE = 64, MOST_PREFETCHED = 512;  // Then the processor sees the pattern.

DEVICE void prefetch_row(const Table& table, int64_t row) {
  UNROLL for (int k = 0; k < ARRAYS; k++) {
    const char* from = table.row_of(k, row);
    int64_t bytes = table.row_bytes[k] < MOST_PREFETCHED ? table.row_bytes[k] : MOST_PREFETCHED;
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(from + at, 1);
    __builtin_prefetch(from + bytes - 1, 1);
  }
}

struct Grouped {
  Table table;
  Batch batch;
  int32_t *next, *firsts;
  double S[STEP_VALUES + 1];
};

DEVICE void add_atomically(double* to, double term) {
  double old, sum;
  __atomic_load(to, &old, __ATOMIC_RELAXED);
  do sum = old + term;
  while (!__atomic_compare_exchange(to, &old, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

// `work` is a copy, which no store to a row can alias.
static void update_rows(const Grouped work, int64_t begin, int64_t end) {
  double totals[TOTALS + 1] = {};
  for (int64_t start = begin; start < end; start += ROWS_PER_BURST) {
    int64_t stop = start + ROWS_PER_BURST < end ? start + ROWS_PER_BURST : end;
    for (int64_t k = start; k < stop; k++) prefetch_row(work.table, work.batch.id(work.firsts[k]));
    for (int64_t k = start; k < stop; k++) {
      Repeats repeats = {work.batch.gradients, work.next, work.table.width, work.firsts[k]};
      update_row(work.table, work.S, work.batch.id(repeats.first), repeats, totals);
    }
  }
  for (int k = 0; k < TOTALS; k++) add_atomically(work.table.totals + k, totals[k]);
}

// Python has checked them too, but a wrong one here would write outside the table.
template <class Id> static bool all_below(const Id* ids, int64_t count, int64_t rows) {
  bool below = true;
  for (int64_t i = 0; i < count; i++) below &= (uint64_t)(int64_t)ids[i] < (uint64_t)rows;
  return below;
}

extern "C" int Update(const Table* table, const double* constants, const double* inputs,
                      const void* ids, int64_t id_bytes, const float* gradients, int64_t count) {
  if (!(id_bytes == 8 ? all_below((const int64_t*)ids, count, table->rows)
                      : all_below((const int32_t*)ids, count, table->rows))) return OUT_OF_RANGE;
  int bits = 1;
  while (((int64_t)1 << bits) < 2 * count) bits++;
  int32_t* scratch = (int32_t*)malloc((2 * count + ((int64_t)1 << bits)) * sizeof(int32_t));
  if (!scratch) return OUT_OF_MEMORY;
  Grouped work = {*table, {ids, id_bytes, gradients, count}, scratch, scratch + count, {}};
  compute_step({inputs, constants}, work.S);

  int64_t rows = group(work.batch, work.next, work.firsts, scratch + 2 * count, bits);
  int64_t useful = count * table->width / ELEMENTS_PER_THREAD;
  int64_t grain = useful > 1 && threads > 1 ? rows / (8 * threads) + 1 : rows;
  in_parallel(rows, grain, useful, [&](int64_t begin, int64_t end) { update_rows(work, begin, end); });
  free(scratch);
  return DONE;
}
