// What a launch is given. The layout of `Header` and `Tensor` mirrors tables.py.
enum Input { TABLE, CHUNKS, NUMBERS, WORKSPACE, ADDRESSES, FIRST_SCALAR };

struct Header { int64_t tensors, elements, settings_at; };

struct Tensor {
  int64_t kernel, group, key, weight, gradient, bindings;
  int64_t size, start, length, position, offset, block_offset, first_chunk, chunks;
};

struct Chunk { int64_t tensor, begin, end; };

struct Call {
  void* const* data;
  const int8_t* kinds;  // Of each input; only the gradients' vary.

  DEVICE const Header& header() const { return *(const Header*)data[TABLE]; }
  DEVICE const Tensor& tensor(int64_t i) const { return ((const Tensor*)(&header() + 1))[i]; }
  DEVICE const Chunk& chunk(int64_t i) const { return ((const Chunk*)data[CHUNKS])[i]; }
  DEVICE double* numbers() const { return (double*)data[NUMBERS]; }
  DEVICE double* settings(int64_t group) const {
    return numbers() + header().settings_at + group * SETTINGS;
  }
  DEVICE double* step_values() const { return (double*)data[WORKSPACE]; }
  DEVICE double* tensor_values(int64_t i) const {
    return step_values() + STEP_VALUES + i * TENSOR_VALUES;
  }
  DEVICE double* partial_sums(int64_t chunk) const {
    return tensor_values(header().tensors) + chunk * SUMS;
  }
  template <class T> DEVICE T* slot(const Tensor& t, int number) const {
    return (T*)data[((const int64_t*)data[TABLE])[t.bindings + number]];
  }

  // Both add in a fixed order, so results do not depend on the number of threads.
  DEVICE double sum_of_chunks(const Tensor& t, int sum) const {
    const double* partial = partial_sums(t.first_chunk) + sum;
    double result = 0;
    for (int64_t i = 0; i < t.chunks; i++) result += partial[i * SUMS];
    return result;
  }
  DEVICE double sum_of_tensors(int column) const {
    const double* terms = tensor_values(0) + column;
    double result = 0;
    for (int64_t i = 0, n = header().tensors; i < n; i++) result += terms[i * TENSOR_VALUES];
    return result;
  }
};
