// On a GPU a lane is a plain number, and a thread takes four elements in one wide load.
constexpr int WIDTH = 1, PARTS = 4, THREADS = 256, WARP = 32;

// Without a number of blocks, ptxas may spill a register to fit one more.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)

typedef float Floats;
typedef double Doubles;
typedef int32_t Ints;
typedef uint32_t Words;
typedef uint16_t Shorts;
typedef int8_t Chars;
typedef uint8_t Bytes;
typedef bool Truths;

#define CONVERT(value, type) ((type)(value))
#define EACH_LANE(expression) int l = 0; return expression

DEVICE Floats splat(float x) { return x; }
DEVICE Truths splat(bool x) { return x; }
DEVICE Words lane_numbers() { return 0; }
DEVICE float lane(float x, int) { return x; }
DEVICE double lane(double x, int) { return x; }
DEVICE Truths truth_not(Truths x) { return !x; }

DEVICE Floats from_float16(Shorts x) {
  Floats result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x));
  return result;
}
DEVICE Floats from_bfloat16(Shorts x) { return bits_as<Floats>((Words)x << 16); }
DEVICE Shorts to_float16(Floats x) {
  Shorts result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(x));
  return result;
}

DEVICE Floats lanes_sqrt(Floats x) { return sqrtf(x); }
DEVICE Floats lanes_floor(Floats x) { return floorf(x); }

template <int BYTES> struct Word;
template <> struct Word<4> { typedef uint32_t type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<16> { typedef uint4 type; };

DEVICE Ints integers(Ints x) { return x; }
DEVICE Chars low_bytes(Ints x) { return (Chars)x; }
DEVICE Shorts low_shorts(Words x) { return (Shorts)x; }
DEVICE Ints greater(Ints x, Ints y) { return x > y ? x : y; }
DEVICE Ints lesser(Ints x, Ints y) { return x < y ? x : y; }
DEVICE Floats lesser_or_second(Floats x, Floats y) { return x < y ? x : y; }

struct WideSum {
  double sum = 0;
  // The product of two floats is exact in a double, so fusing changes no bit.
  DEVICE void add(float x, float y) { sum = fma((double)x, (double)y, sum); }
  DEVICE void add_one(double x) { sum += x; }
  DEVICE double total() const { return sum; }
};

template <class Raw, class T> DEVICE void read_some(Raw& raw, const T* from, int n) {
  UNROLL for (int k = 0; k < PARTS; k++) {
    if (k < n) raw.part[k] = ((decltype(&raw.part[0]))from)[k];
  }
}
template <class Raw, class T> DEVICE void write_some(T* to, Raw raw, int n) {
  UNROLL for (int k = 0; k < PARTS; k++) {
    if (k < n) ((decltype(&raw.part[0]))to)[k] = raw.part[k];
  }
}

// In PTX, or the compiler merges a wide store with the narrow ones of the other branch.
DEVICE void store_wide(void* to, uint4 x) {
  asm volatile("st.v4.u32 [%0], {%1, %2, %3, %4};"
               : : "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}
template <class Wide> DEVICE void store_wide(void* to, Wide x) { *(Wide*)to = x; }

// How many elements a thread has in a turn, and whether all their addresses are known to be aligned.
struct Count {
  int elements;
  bool is_aligned;
  DEVICE Count(int elements, bool is_aligned = false) : elements(elements), is_aligned(is_aligned) {}
  DEVICE operator int() const { return elements; }
};

// One wide access needs an address that allows it; a view may start anywhere.
template <class T> DEVICE bool is_aligned(const T* at) { return (uintptr_t)at % (PARTS * sizeof(T)) == 0; }
template <class T> DEVICE bool is_whole(const T* at, Count n) {
  return n == PARTS && (n.is_aligned || is_aligned(at));
}
template <class Raw, class T> DEVICE void read_whole(Raw& raw, const T* from) {
  raw = bits_as<Raw>(*(const typename Word<sizeof(Raw)>::type*)from);
}
template <class Raw, class T> DEVICE void write_whole(T* to, const Raw& raw) {
  store_wide(to, bits_as<typename Word<sizeof(Raw)>::type>(raw));
}

DEVICE double sum_of_warp(double own) {
  for (int offset = WARP / 2; offset; offset /= 2) own += __shfl_xor_sync(~0u, own, offset);
  return own;
}

// A warp holds one block.
DEVICE Ints widest_in_block(Ints own) {
  for (int offset = 16; offset; offset /= 2) own = greater(own, __shfl_xor_sync(~0u, own, offset));
  return own;
}
