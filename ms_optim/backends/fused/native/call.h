// What the stages of a dense step are given. The layout of `Header` and `Tensor` mirrors tables.py.
enum Input { TABLE, CHUNKS, NUMBERS, WORKSPACE, ADDRESSES, FIRST_SCALAR };

// Muon's iteration has `room` tiles in the input `room_at`; see newton_schulz.h.
struct Header { int64_t tensors, elements, settings_at, room, room_at; };

struct Tensor {
  int64_t kernel, row, key, weight, gradient, bindings;
  int64_t size, start, length, position, offset, block_offset, first_chunk, chunks, shape;
  int64_t gradient_start;
};

struct Chunk { int64_t tensor, begin, end; };

// Where a GPU's blocks put their chunks' sums together.
struct TensorSum {
  double total;
  uint32_t chunks_done;
};

struct Step {
  void* const* data;
  const int8_t* kinds;  // Of each input; only the gradients' vary.

  DEVICE const Header& header() const { return *(const Header*)data[TABLE]; }
  DEVICE const Tensor& tensor(int64_t i) const { return ((const Tensor*)(&header() + 1))[i]; }
  DEVICE const Chunk& chunk(int64_t i) const { return ((const Chunk*)data[CHUNKS])[i]; }
  DEVICE double* numbers() const { return (double*)data[NUMBERS]; }
  DEVICE double* settings(int64_t row) const {
    return numbers() + header().settings_at + row * SETTINGS;
  }
  template <class T> DEVICE T& scalar(int number) const { return *(T*)data[FIRST_SCALAR + number]; }
  DEVICE double* step_values() const { return (double*)data[WORKSPACE]; }
  DEVICE double* tensor_values(int64_t i) const {
    return step_values() + STEP_VALUES + i * TENSOR_VALUES;
  }
  DEVICE TensorSum* tensor_sums(int64_t i) const {
    return (TensorSum*)tensor_values(header().tensors) + i * SUMS;
  }
  DEVICE double* partial_sums(int64_t chunk) const {
    return (double*)tensor_sums(header().tensors) + chunk * SUMS;
  }

  // All sums add in a fixed order, so results do not depend on the number of threads.
  DEVICE double sum_of_tensors(int column) const {
    const double* terms = tensor_values(0) + column;
    double result = 0;
    for (int64_t i = 0, n = header().tensors; i < n; i++) result += terms[i * TENSOR_VALUES];
    return result;
  }
};

struct Gradient {
  const void* data;
  int8_t kind;
  int64_t start;

  DEVICE V load(int64_t i, Count n) const {
    if (kind == FLOAT32) return ::load((const float*)data + start + i, n);
    if (kind == FLOAT16) return ::load((const float16*)data + start + i, n);
    if (kind == BFLOAT16) return ::load((const bfloat16*)data + start + i, n);
    return spread(0.0f);
  }
  DEVICE double one(int64_t i) const {
    return kind == FLOAT64 ? ((const double*)data)[start + i] : lane(load(i, 1).part[0], 0);
  }
};

// One tensor and, in a pass, one chunk of it.
struct Member {
  const Step& c;
  const Tensor& t;
  int64_t chunk;

  DEVICE int64_t kernel() const { return t.kernel; }
  DEVICE int64_t size() const { return t.size; }
  // The number of axes, and then their sides.
  DEVICE const int64_t* shape() const { return (const int64_t*)c.data[TABLE] + t.shape; }
  DEVICE int64_t key() const { return t.key; }
  DEVICE int64_t index() const { return &t - &c.tensor(0); }
  DEVICE int64_t start() const { return t.start; }
  DEVICE int64_t begin() const { return c.chunk(chunk).begin; }
  DEVICE int64_t end() const { return c.chunk(chunk).end; }
  DEVICE bool present() const { return c.kinds[t.gradient] != ABSENT; }
  DEVICE double setting(int column) const { return c.settings(t.row)[column]; }
  DEVICE bool writes_numbers() const { return true; }
  DEVICE bool may_bypass_cache(const float* to) const {
    return ::may_bypass_cache(c.header().elements, to);
  }

  DEVICE Gradient gradient() const {
    return {c.data[t.gradient], c.kinds[t.gradient], t.gradient_start};
  }
  template <class T> DEVICE T* weights() const { return (T*)c.data[t.weight] + t.start; }
  template <class T> DEVICE T* buffer(int slot) const {
    return (T*)c.data[((const int64_t*)c.data[TABLE])[t.bindings + slot]];
  }
  template <class T> DEVICE T* elements(int slot) const { return buffer<T>(slot) + t.offset; }
  template <class T> DEVICE T* blocks(int slot) const { return buffer<T>(slot) + t.block_offset; }
  template <class T> DEVICE T* number(int slot) const { return buffer<T>(slot) + t.position; }

  // Each device has its own way from the chunks' sums to the tensor's.
  DEVICE void finish_sum(int number, const Sum& sum) const;
  DEVICE double sum(int number) const;
};

#define RUN_MEMBER(stage, index, chunk)                    \
  {                                                        \
    Member t = {c, c.tensor(index), chunk};                \
    stage(t, c.step_values(), c.tensor_values(index));     \
  }
#define RUN_TENSOR(stage, index) RUN_MEMBER(stage, index, 0)
#define ON_ELEMENT(stage) \
  if (c.chunk(chunk).begin < c.chunk(chunk).end) RUN_MEMBER(stage, c.chunk(chunk).tensor, chunk)
