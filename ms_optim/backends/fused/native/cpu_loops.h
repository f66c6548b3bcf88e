// How one thread goes through elements.
#define SPAN(...) t.begin(), t.end()
#define ELEMENTS(i, n) [&](int64_t i, int n) __attribute__((always_inline))

template <class Body> DEVICE void for_elements(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
  for (; i + LANES <= end; i += LANES) body(i, LANES);
  if (i < end) body(i, (int)((end - i) % LANES));
}

// A loop that needs its blocks' maxima goes through each block twice, keeping values in between.
constexpr int TURNS = BLOCK / LANES;
#define IN_TURN(i, n, turn) [&](int64_t i, int n, int turn) __attribute__((always_inline))
#define BETWEEN [&]() __attribute__((always_inline))

template <class Early, class Between, class Late>
DEVICE void for_blocks(int64_t begin, int64_t end, Early early, Between between, Late late) {
  int64_t rest = end - (end - begin) % BLOCK;
  for (int64_t from = begin; from < rest; from += BLOCK) {
    if (from % BLOCK) __builtin_unreachable();  // So a block's scale is fetched and stored once.
    for (int turn = 0; turn < TURNS; turn++) early(from + turn * LANES, LANES, turn);
    between();
    for (int turn = 0; turn < TURNS; turn++) late(from + turn * LANES, LANES, turn);
  }
  auto lanes = [&](int64_t i) { return end - i < LANES ? (int)((end - i) % LANES) : LANES; };
  for (int64_t i = rest; i < end; i += LANES) early(i, lanes(i), (i - rest) / LANES);
  between();
  for (int64_t i = rest; i < end; i += LANES) late(i, lanes(i), (i - rest) / LANES);
}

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
