// How a block adds a chunk's elements to the sums of their lines. In each turn the threads share
// their terms, and each line has one writer, so the order is fixed.
template <class T> struct AxisSum : ChunkSums<T> {
  using ChunkSums<T>::fold;
  using ChunkSums<T>::sums;
  static constexpr int TURN = THREADS * LANES;

  template <class Part> DEVICE AxisSum(const Part& t, PartialSums<T> all)
      : ChunkSums<T>(t, all, threadIdx.x, THREADS) {}

  DEVICE void add(int64_t i, int n, const V& own) { add(i, n, own.part); }
  DEVICE void add(int64_t i, int n, const T* own) {
    __shared__ T terms[TURN];
    UNROLL for (int l = 0; l < LANES; l++) terms[threadIdx.x * LANES + l] = l < n ? own[l] : 0;
    __syncthreads();
    const int64_t base = i - threadIdx.x * LANES, left = this->end - base;
    const int count = left < TURN ? (int)left : TURN;
    if (fold.inner == 1 && fold.length >= WARP) by_warps(terms, base, count);
    else by_threads(terms, base, count);
    __syncthreads();
  }
  DEVICE void finish() {}

  LARGE void by_warps(const T* terms, int64_t base, int count) {
    const int64_t length = fold.length;
    for (int64_t row = base / length + threadIdx.x / WARP; row * length < base + count; row += THREADS / WARP) {
      const int64_t from = row * length - base, to = from + length < count ? from + length : count;
      double sum = 0;
      for (int64_t k = (from > 0 ? from : 0) + threadIdx.x % WARP; k < to; k += WARP) sum += terms[k];
      sum = sum_of_warp(sum);
      if (threadIdx.x % WARP == 0) sums[row] += sum;
    }
  }
  // A line's first element in the turn collects the others.
  LARGE void by_threads(const T* terms, int64_t base, int count) {
    const int64_t inner = fold.inner, span = fold.span();
    for (int first = threadIdx.x; first < count; first += THREADS) {
      const int64_t position = (base + first) / span, within = base + first - position * span;
      if (first >= inner && within >= inner) continue;
      const int64_t to = first + span - within < count ? first + span - within : count;
      T sum = 0;
      for (int64_t k = first; k < to; k += inner) sum += terms[k];
      sums[position * inner + within % inner] += sum;
    }
  }
};
