// A batch of gradient rows, as both devices see it.
constexpr int32_t NONE = -1;

struct Batch {
  const void* ids;
  int64_t id_bytes;
  const float* gradients;
  int64_t count;

  DEVICE int64_t id(int64_t position) const {
    return id_bytes == 8 ? ((const int64_t*)ids)[position] : ((const int32_t*)ids)[position];
  }
};

// Repeats are found with a hash table of 2**bits buckets that is at most half full.
DEVICE uint64_t first_bucket(int64_t id, int bits) {
  return (uint64_t)id * 0x9E3779B97F4A7C15ull >> (64 - bits);
}
