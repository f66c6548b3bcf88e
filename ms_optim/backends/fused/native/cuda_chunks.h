// How a block goes through a chunk of a tensor, and adds up the chunks' sums.

// A thread waits at each branch around a load, so these are tested once for a chunk.
struct Span {
  int64_t begin, end;
  bool is_aligned = true;
  int8_t gradient = FLOAT32;
  Kind weights;

  template <class Part, class... Runs>
  DEVICE Span(const Part& t, Kind weights, Runs... runs) : begin(t.begin()), end(t.end()), weights(weights) {
    (take_in(runs), ...);
  }
  template <class T> DEVICE void take_in(T* run) { is_aligned &= ::is_aligned(run + begin); }
  DEVICE void take_in(Gradient run) {
    gradient = run.kind;
    if (gradient == FLOAT32) take_in((const float*)run.data + run.start);
    else take_in((const float16*)run.data + run.start);
  }
};
#define SPAN(...) Span(t, __VA_ARGS__)

// Whole turns have a loop without branches for each usual dtype of the gradient: float32 and the
// weights' own. The loop that tests every access takes what is left.
template <class Body> DEVICE void for_elements(Span span, Body body) {
  constexpr int TURN = THREADS * LANES;
  int64_t base = span.begin;
  auto whole_turns = [&]() __attribute__((always_inline)) {
    for (; base + TURN <= span.end; base += TURN) body(base + threadIdx.x * LANES, Count(LANES, true));
  };
  if (span.is_aligned && span.gradient == FLOAT32) whole_turns();
  else if (span.is_aligned && span.gradient == span.weights) whole_turns();
  for_elements(base, span.end, body);
}

// All warps take a block each at once, so a thread keeps its values in registers.
constexpr int TURNS = 1;
#define IN_TURN(i, n, turn) [&](int64_t i, Count n, int turn) __attribute__((always_inline))
#define BETWEEN [&]() __attribute__((always_inline))

template <class Early, class Between, class Late>
DEVICE void for_blocks(Span span, Early early, Between between, Late late) {
  for_elements(span, ELEMENTS(i, n) { early(i, n, 0), between(), late(i, n, 0); });
}

// The block that finishes a tensor last has a warp add all chunks' sums, in a fixed order.
DEVICE void Member::finish_sum(int number, const Sum& sum) const {
  double own = sum_of_team(sum);
  if (threadIdx.x >= WARP) return;
  TensorSum& whole = c.tensor_sums(index())[number];
  int is_last = 0;
  if (threadIdx.x == 0) {
    c.partial_sums(chunk)[number] = own;
    __threadfence();  // Whoever counts this chunk finds its sum.
    is_last = atomicAdd(&whole.chunks_done, 1) + 1 == t.chunks;
  }
  if (!__shfl_sync(~0u, is_last, 0)) return;
  __threadfence();
  const volatile double* partial = c.partial_sums(t.first_chunk) + number;
  double total = 0;
  for (int64_t i = threadIdx.x; i < t.chunks; i += WARP) total += partial[i * SUMS];
  total = sum_of_warp(total);
  if (threadIdx.x == 0) whole = {total, 0};
}
DEVICE double Member::sum(int number) const { return c.tensor_sums(index())[number].total; }
