// How one thread goes through elements.
#define ELEMENTS(i, n) [&](int64_t i, int n) __attribute__((always_inline))

template <class Body> DEVICE void for_elements(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
  for (; i + LANES <= end; i += LANES) body(i, LANES);
  if (i < end) body(i, (int)((end - i) % LANES));
}

// A loop that needs its blocks' maxima goes through each block twice, keeping values in between.
#define FOR_BLOCKS(from, to, begin, end)                                                        \
  for (int64_t from = begin, last = end, to; to = from + BLOCK < last ? from + BLOCK : last, from < last; \
       from = to)
constexpr int TURNS = BLOCK / LANES;
DEVICE int turn(int64_t offset) { return (uint64_t)offset / LANES; }

// A plain store first reads the line that it overwrites. A large step gains nothing from having
// that line in the cache, so state that it only writes goes straight to memory.
constexpr int64_t ELEMENTS_BEYOND_CACHE = 1 << 22;
DEVICE bool may_bypass_cache(int64_t elements, const float* to) {
  return elements >= ELEMENTS_BEYOND_CACHE && (uintptr_t)to % sizeof(Floats) == 0;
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

DEVICE double sum_of_team(const Sum& sum) { return sum.own(); }
DEVICE bool leads_team() { return true; }
