// What all the other headers build on.
#ifdef __CUDACC_RTC__
// NVRTC has no standard headers.
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t, uintptr_t;
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define MATH(name) name
#else
#include <stdint.h>
#include <string.h>
#define DEVICE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define MATH(name) __builtin_##name  // <math.h> would add a third to the time to compile.
#endif

constexpr int BLOCK = 128;
enum Kind : int8_t { ABSENT, FLOAT32, FLOAT16, BFLOAT16, FLOAT64 };
struct float16 { uint16_t bits; };
struct bfloat16 { uint16_t bits; };

template <class To, class From> DEVICE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DEVICE double infinity() { return bits_as<double>(0x7FF0000000000000ull); }
DEVICE double not_a_number() { return bits_as<double>(0x7FF8000000000000ull); }
