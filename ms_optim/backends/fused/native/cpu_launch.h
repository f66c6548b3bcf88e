// Runs scalar code on the calling thread, and shares a pass's chunks among the pool.
#define ELEMENTS(i, n) [&](int64_t i, int n) __attribute__((always_inline))

template <class Body> DEVICE void for_elements(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
  for (; i + LANES <= end; i += LANES) body(i, LANES);
  if (i < end) body(i, (int)((end - i) % LANES));
}

// A loop that needs its blocks' maxima goes through each block twice, keeping values in between.
#define FOR_BLOCKS(from, to, begin, end)                                          \
  for (int64_t from = begin, to; to = from + BLOCK < end ? from + BLOCK : end, from < end; from = to)
constexpr int TURNS = BLOCK / LANES;
DEVICE int turn(int64_t offset) { return (uint64_t)offset / LANES; }

// A plain store first reads the line that it overwrites. A large step gains nothing from having
// that line in the cache, so state that it only writes goes straight to memory.
constexpr int64_t ELEMENTS_BEYOND_CACHE = 1 << 22;
DEVICE bool may_bypass_cache(const Call& c, const float* to) {
  return c.header().elements >= ELEMENTS_BEYOND_CACHE && (uintptr_t)to % sizeof(Floats) == 0;
}
DEVICE void store_unread(float* to, int n, const V& x, bool bypass) {
#if defined(__AVX2__)
  if (bypass && n == LANES) {
    asm("vmovntps %1, %0" : "=m"(*(Floats*)to) : "v"(x.part[0]));
    return;
  }
#endif
  store(to, n, x);
}

DEVICE void finish_sum(const Sum& sum, double* to) { *to = sum.own(); }
DEVICE int first_tensor() { return 0; }
DEVICE int tensor_stride() { return 1; }
DEVICE void barrier() {}

template <class Scalars> static void run_scalars(const Call& call, int64_t) {
  FlushSubnormals flush;
  Scalars::run(call);
}

template <class Pass> static void run_pass(const Call& call, int64_t chunks) {
  int64_t grain = chunks / (RUNS_PER_THREAD * threads) + 1;
  int64_t useful = call.header().elements / ELEMENTS_PER_THREAD;
  in_parallel(chunks, grain, useful, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; chunk++) Pass::run(call, chunk);
    __sync_synchronize();  // Also orders the stores that bypassed the cache.
  });
}

#define SCALARS(name) run_scalars<name>(Call{data, kinds}, chunks);
#define PASS(name) run_pass<name>(Call{data, kinds}, chunks);
#define SEGMENT(number, stages) \
  extern "C" void Segment##number(void** data, const int8_t* kinds, int64_t chunks) { stages }
