// How a TEAM of threads goes through elements: a block for a chunk, or a warp for a table's row.
#define ELEMENTS(i, n) [&](int64_t i, Count n) __attribute__((always_inline))

// Every thread takes every turn, if only with no elements, because warps exchange values.
template <class Body> DEVICE void for_elements(int64_t begin, int64_t end, Body body) {
  for (int64_t base = begin; base < end; base += TEAM * LANES) {
    int64_t i = base + threadIdx.x % TEAM * LANES, left = end - i;
    body(i, left >= LANES ? LANES : left > 0 ? (int)left : 0);
  }
}

// A GPU does not read what it overwrites.
DEVICE bool may_bypass_cache(int64_t, const float*) { return false; }
DEVICE void store_unread(float* to, Count n, const V& x, bool) { store(to, n, x); }

// All threads of a warp get it. Of a block, only the leader does.
DEVICE double sum_of_team(const Sum& sum) {
  double own = sum_of_warp(sum.own());
  if (TEAM == WARP) return own;
  __shared__ double warps[THREADS / WARP];
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = own;
  __syncthreads();
  for (int warp = 1; threadIdx.x == 0 && warp < THREADS / WARP; warp++) own += warps[warp];
  __syncthreads();
  return own;
}

// It returns once all of the warp's threads are here, and so have read what the leader overwrites.
DEVICE bool leads_team() {
  __syncwarp();
  return threadIdx.x % TEAM == 0;
}
