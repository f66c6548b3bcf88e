// The kernels that launcher.h queues: one block for scalar code, one for each chunk of a pass.
#define ELEMENTS(i, n) [&](int64_t i, int n)

// Every thread takes every turn, if only with no elements, because warps exchange values.
template <class Body> DEVICE void for_elements(int64_t begin, int64_t end, Body body) {
  for (int64_t base = begin; base < end; base += THREADS * LANES) {
    int64_t i = base + threadIdx.x * LANES, left = end - i;
    body(i, left >= LANES ? LANES : left > 0 ? (int)left : 0);
  }
}

// All warps take a block each at once, so a thread keeps its values in registers.
#define FOR_BLOCKS(from, to, begin, end)                                                   \
  for (int64_t from = begin, to;                                                           \
       to = from + THREADS * LANES < end ? from + THREADS * LANES : end, from < end; from = to)
constexpr int TURNS = 1;
DEVICE int turn(int64_t) { return 0; }

// A GPU does not read what it overwrites.
DEVICE bool may_bypass_cache(const Call&, const float*) { return false; }
DEVICE void store_unread(float* to, int n, const V& x, bool) { store(to, n, x); }

DEVICE void finish_sum(const Sum& sum, double* to) {
  __shared__ double warps[THREADS / WARP];
  double own = sum_of_warp(sum.own());
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = own;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / WARP; warp++) own += warps[warp];
    *to = own;
  }
  __syncthreads();
}

DEVICE int first_tensor() { return threadIdx.x; }
DEVICE int tensor_stride() { return THREADS; }
DEVICE void barrier() { __syncthreads(); }

// Some of the launch's addresses. Scalar code first puts them where all kernels find them.
constexpr int MOST_SENT = 440;
struct Sent {
  int32_t first, count;
  void* data[MOST_SENT];
  int8_t kinds[MOST_SENT];
};

#define RECEIVING(name, then)                                  \
  KERNEL name(const Call call, const Sent sent) {              \
    for (int i = threadIdx.x; i < sent.count; i += THREADS) {  \
      ((void**)call.data)[sent.first + i] = sent.data[i];      \
      ((int8_t*)call.kinds)[sent.first + i] = sent.kinds[i];   \
    }                                                          \
    barrier();                                                 \
    then;                                                      \
  }

RECEIVING(receive, )
#define SCALARS(name) RECEIVING(run_##name, name::run(call))
#define PASS(name) \
  KERNEL run_##name(const Call call) { name::run(call, blockIdx.x); }
#define SEGMENT(number, stages) stages
