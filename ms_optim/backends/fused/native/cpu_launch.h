// Runs scalar stages on the calling thread, and shares a pass's chunks among the pool.
template <class Pass> static void run_pass(const Step& c, int64_t chunks, Pass pass) {
  int64_t grain = chunks / (RUNS_PER_THREAD * threads) + 1;
  int64_t useful = c.header().elements / ELEMENTS_PER_THREAD;
  in_parallel(chunks, grain, useful, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; chunk++) pass(chunk);
    __sync_synchronize();  // Also orders the stores that bypassed the cache.
  });
}

DEVICE void Member::finish_sum(int number, const Sum& sum) const {
  c.partial_sums(chunk)[number] = sum.own();
}
DEVICE double Member::sum(int number) const {
  const double* partial = c.partial_sums(t.first_chunk) + number;
  double result = 0;
  for (int64_t i = 0; i < t.chunks; i++) result += partial[i * SUMS];
  return result;
}

#define ON_STEP(stage) stage(c, c.step_values());
#define ON_TENSOR(stage) \
  for (int64_t i = 0; i < c.header().tensors; i++) RUN_TENSOR(stage, i)
#define SCALARS(time, stages) { FlushSubnormals flush; stages }
#define PASS(time, stage) run_pass(c, chunks, [&](int64_t chunk) { stage });
#define SEGMENT(number, kernels)                                                      \
  extern "C" void Segment##number(void** data, const int8_t* kinds, int64_t chunks) { \
    const Step c = {data, kinds};                                                     \
    kernels                                                                           \
  }
