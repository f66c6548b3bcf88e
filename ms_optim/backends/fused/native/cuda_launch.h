// The kernels that launcher.h queues: one block for scalar stages, one for each chunk of a pass.

// Some of the launch's addresses. A scalar kernel first puts them where all kernels find them.
constexpr int MOST_SENT = 440;
struct Sent {
  int32_t first, count;
  void* data[MOST_SENT];
  int8_t kinds[MOST_SENT];
};

#define RECEIVING(name, ...)                                  \
  KERNEL name(const Step c, const Sent sent) {                \
    for (int i = threadIdx.x; i < sent.count; i += THREADS) { \
      ((void**)c.data)[sent.first + i] = sent.data[i];        \
      ((int8_t*)c.kinds)[sent.first + i] = sent.kinds[i];     \
    }                                                         \
    __VA_ARGS__                                               \
  }
RECEIVING(receive, )

#define ON_STEP(stage) \
  __syncthreads();     \
  if (threadIdx.x == 0) stage(c, c.step_values());
#define ON_TENSOR(stage) \
  __syncthreads();       \
  for (int64_t i = threadIdx.x; i < c.header().tensors; i += THREADS) RUN_TENSOR(stage, i)
#define SCALARS(time, ...) RECEIVING(SCALARS_##time, __VA_ARGS__)
#define PASS(time, stage) \
  KERNEL PASS_##time(const Step c) { int64_t chunk = blockIdx.x; stage }
#define SEGMENT(number, kernels) kernels
