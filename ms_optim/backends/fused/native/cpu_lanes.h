// The processor's own vectors, and their conversions. Inline assembly stands in for
// <immintrin.h>, which would double the time to compile.
#if defined(__AVX512F__)
constexpr int WIDTH = 16;
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;
#endif

constexpr int PARTS = 1;

#define LANES_OF(type, name) typedef type name __attribute__((vector_size(WIDTH * sizeof(type))))
LANES_OF(float, Floats);
LANES_OF(double, Doubles);
LANES_OF(int32_t, Ints);
LANES_OF(uint32_t, Words);
LANES_OF(uint16_t, Shorts);
LANES_OF(int8_t, Chars);
LANES_OF(uint8_t, Bytes);
typedef Ints Truths;

#if defined(__clang__) || __GNUC__ >= 9
#define CONVERT(value, type) __builtin_convertvector(value, type)
#else
template <class To, class From> DEVICE To converted(const From& from) {
  To to = {};
  for (unsigned l = 0; l < sizeof from / sizeof from[0]; l++) to[l] = from[l];
  return to;
}
#define CONVERT(value, type) converted<type>(value)
#endif
#define EACH_LANE(expression)                              \
  Floats result;                                           \
  for (int l = 0; l < WIDTH; l++) result[l] = expression;  \
  return result

DEVICE Floats splat(float x) { return x - Floats{}; }
DEVICE Truths splat(bool x) { return (x ? -1 : 0) - Ints{}; }
DEVICE Words lane_numbers() {
  Words result;
  UNROLL for (int l = 0; l < WIDTH; l++) result[l] = l;
  return result;
}
DEVICE float lane(Floats x, int l) { return x[l]; }
DEVICE double lane(const Doubles& x, int l) { return x[l]; }
DEVICE Truths truth_not(Truths x) { return ~x; }

#if defined(__AVX2__) && defined(__F16C__)
DEVICE Floats lanes_sqrt(Floats x) {
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  return x;
}
DEVICE Floats lanes_floor(Floats x) {
#if defined(__AVX512F__)
  asm("vrndscaleps $9, %1, %0" : "=v"(x) : "v"(x));
#else
  asm("vroundps $9, %1, %0" : "=x"(x) : "x"(x));
#endif
  return x;
}
DEVICE Floats from_float16(Shorts x) {
  Floats result;
  asm("vcvtph2ps %1, %0" : "=v"(result) : "xm"(x));
  return result;
}
DEVICE Shorts to_float16(Floats x) {
  Shorts result;
  asm("vcvtps2ph $0, %1, %0" : "=x"(result) : "v"(x));
  return result;
}
#elif defined(__aarch64__)
// One instruction, from a register with the lanes `from` to one with the lanes `to`.
#define NEON(Result, name, Argument, instruction, to, from)          \
  DEVICE Result name(Argument x) {                                   \
    Result result;                                                   \
    asm(instruction " %0." to ", %1." from : "=w"(result) : "w"(x)); \
    return result;                                                   \
  }
NEON(Floats, lanes_sqrt, Floats, "fsqrt", "4s", "4s")
NEON(Floats, lanes_floor, Floats, "frintm", "4s", "4s")
NEON(Floats, from_float16, Shorts, "fcvtl", "4s", "4h")
NEON(Shorts, to_float16, Floats, "fcvtn", "4h", "4s")
#else
DEVICE Floats lanes_sqrt(Floats x) { EACH_LANE(MATH(sqrtf)(x[l])); }
DEVICE Floats lanes_floor(Floats x) { EACH_LANE(MATH(floorf)(x[l])); }
DEVICE Floats from_float16(Shorts x) {
  Words bits = CONVERT(x, Words), size = bits & 0x7FFF;
  Words normal = (size << 13) + (size >= 0x7C00 ? 0x70000000u - Words{} : 0x38000000u - Words{});
  Words small = bits_as<Words>(CONVERT((Ints)size, Floats) * (1.0f / (1 << 24)));
  return bits_as<Floats>((size < 0x400 ? small : normal) | (bits & 0x8000) << 16);
}
DEVICE Shorts to_float16(Floats x) {
  Words bits = bits_as<Words>(x), size = bits & 0x7FFFFFFF;
  Words normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
  // Adding a half leaves a subnormal's bits, rounded, at the bottom of the mantissa.
  Words small = bits_as<Words>(bits_as<Floats>(size) + 0.5f) - 0x3F000000;
  Words huge = size > 0x7F800000 ? 0x7E00u - Words{} : 0x7C00u - Words{};
  Words result = size >= 0x47800000 ? huge : size < 0x38800000 ? small : normal;
  return CONVERT(result | (bits >> 16 & 0x8000), Shorts);
}
#endif

#if defined(__aarch64__)
// Compilers widen these one at a time. Four bytes travel as a float, which has a register.
NEON(Floats, from_bfloat16, Shorts, "shll", "4s", "4h, #16")
NEON(Ints, signed_shorts, float, "sxtl", "8h", "8b")
NEON(Ints, unsigned_shorts, float, "uxtl", "8h", "8b")
NEON(Ints, first_shorts, Ints, "sxtl", "4s", "4h")
DEVICE Ints integers(Chars x) { return first_shorts(signed_shorts(bits_as<float>(x))); }
DEVICE Ints integers(Bytes x) { return first_shorts(unsigned_shorts(bits_as<float>(x))); }
#else
#if defined(__AVX2__)
// Compilers widen these in halves, or one at a time. Clang has no register for a vector of 8 bytes.
template <class Narrow, int BYTES = sizeof(Narrow)> struct InRegister { typedef Narrow type; };
template <class Narrow> struct InRegister<Narrow, 8> { typedef double type; };
#define WIDENING(Narrow, Wide, instruction)                                              \
  DEVICE Wide integers(Narrow x) {                                                       \
    Wide result;                                                                         \
    asm(instruction " %1, %0" : "=v"(result) : "xm"(bits_as<InRegister<Narrow>::type>(x))); \
    return result;                                                                       \
  }
#else
#define WIDENING(Narrow, Wide, instruction) \
  DEVICE Wide integers(const Narrow& x) { return CONVERT(x, Wide); }
#endif
WIDENING(Chars, Ints, "vpmovsxbd")
WIDENING(Bytes, Ints, "vpmovzxbd")
WIDENING(Shorts, Ints, "vpmovzxwd")
DEVICE Floats from_bfloat16(Shorts x) { return bits_as<Floats>((Words)integers(x) << 16); }
#endif

DEVICE Ints greater(Ints x, Ints y) { return x > y ? x : y; }
DEVICE Ints lesser(Ints x, Ints y) { return x < y ? x : y; }

#if defined(__AVX2__)
DEVICE Floats lesser_or_second(Floats x, Floats y) {
  asm("vminps %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
  return x;
}
#else
DEVICE Floats lesser_or_second(Floats x, Floats y) { return x < y ? x : y; }
#endif

#if defined(__AVX512F__)
#define NARROWING(Narrow, name, Wide, instruction)            \
  DEVICE Narrow name(Wide x) {                                \
    Narrow result;                                            \
    asm(instruction " %1, %0" : "=v"(result) : "v"(x));       \
    return result;                                            \
  }
NARROWING(Chars, low_bytes, Ints, "vpmovdb")
NARROWING(Shorts, low_shorts, Words, "vpmovdw")
#elif defined(__AVX2__)
// AVX2 has no narrowing move. Each half gathers its bytes, and one move joins the halves.
template <class Narrow> DEVICE Narrow narrowed(Ints x, Ints bytes, Ints words) {
  asm("vpshufb %2, %1, %0" : "=x"(x) : "x"(x), "x"(bytes));
  asm("vpermd %1, %2, %0" : "=x"(x) : "x"(x), "x"(words));
  return bits_as<Narrow>(x);
}
DEVICE Chars low_bytes(Ints x) { return narrowed<Chars>(x, Ints{} + 0x0C080400, Ints{0, 4}); }
DEVICE Shorts low_shorts(Words x) {
  constexpr int LOW = 0x05040100, HIGH = 0x0D0C0908;
  return narrowed<Shorts>((Ints)x, Ints{LOW, HIGH, 0, 0, LOW, HIGH}, Ints{0, 1, 4, 5});
}
#elif defined(__aarch64__)
NEON(Shorts, low_shorts, Words, "xtn", "4h", "4s")
NEON(float, bytes_of_shorts, Shorts, "xtn", "8b", "8h")
DEVICE Chars low_bytes(Ints x) { return bits_as<Chars>(bytes_of_shorts(low_shorts((Words)x))); }
#else
DEVICE Chars low_bytes(Ints x) { return CONVERT(x, Chars); }
DEVICE Shorts low_shorts(Words x) { return CONVERT(x, Shorts); }
#endif

// A vector of as many doubles is wider than a register, and would be kept in memory.
struct WideSum {
  typedef float Half __attribute__((vector_size(WIDTH * 2)));
  typedef double Wide __attribute__((vector_size(WIDTH * 4)));
  Wide low = {}, high = {};

#if defined(__AVX2__) && !defined(__clang__)
  // GCC would take the halves of a vector through the stack.
  static DEVICE Wide widened(Floats x, int half) {
    Wide result;
#if defined(__AVX512F__)
    if (half) asm("vextractf64x4 $1, %1, %t0; vcvtps2pd %t0, %0" : "=v"(result) : "v"(x));
    else asm("vcvtps2pd %t1, %0" : "=v"(result) : "v"(x));
#else
    if (half) asm("vextractf128 $1, %1, %x0; vcvtps2pd %x0, %0" : "=x"(result) : "x"(x));
    else asm("vcvtps2pd %x1, %0" : "=x"(result) : "x"(x));
#endif
    return result;
  }
#else
  static DEVICE Wide widened(const Floats& x, int half) {
    Half narrow;
    memcpy(&narrow, (const Half*)&x + half, sizeof narrow);
#if defined(__AVX2__)
    Wide result;
    asm("vcvtps2pd %1, %0" : "=v"(result) : "x"(narrow));
    return result;
#elif defined(__aarch64__)
    Wide result;
    if (half) asm("fcvtl2 %0.2d, %1.4s" : "=w"(result) : "w"(x));
    else asm("fcvtl %0.2d, %1.2s" : "=w"(result) : "w"(x));
    return result;
#else
    return CONVERT(narrow, Wide);
#endif
  }
#endif
  // A product of two floats is exact in a double, so fusing it changes no bit.
  static DEVICE Wide plus_product(Wide sum, Wide x, Wide y) {
#if defined(__AVX2__) && defined(__FMA__)
    asm("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
#else
    return sum + x * y;
#endif
  }
  DEVICE void add(Floats x, Floats y) {
    low = plus_product(low, widened(x, 0), widened(y, 0));
    high = plus_product(high, widened(x, 1), widened(y, 1));
  }
  DEVICE void add_one(double x) { low[0] += x; }
  DEVICE double total() const {
    Wide both = low + high;
    double result = 0;
    UNROLL for (int l = 0; l < WIDTH / 2; l++) result += both[l];
    return result;
  }
};

typedef int Count;  // Of the elements in a turn.
DEVICE bool is_whole(const void*, Count n) { return n == WIDTH * PARTS; }

template <class Raw, class T> DEVICE void read_whole(Raw& raw, const T* from) {
  // The processor's own prefetcher stops at the end of each page.
  if (PREFETCH_BYTES) __builtin_prefetch((const char*)from + PREFETCH_BYTES);
  UNROLL for (int k = 0; k < PARTS; k++) memcpy(&raw.part[k], from + k * WIDTH, sizeof raw.part[k]);
}
template <class Raw, class T> DEVICE void write_whole(T* to, const Raw& raw) {
  UNROLL for (int k = 0; k < PARTS; k++) memcpy(to + k * WIDTH, &raw.part[k], sizeof raw.part[k]);
}
template <class Raw, class T> DEVICE void read_some(Raw& raw, const T* from, int n) {
  memcpy(&raw, from, n * sizeof(T));
}
template <class Raw, class T> DEVICE void write_some(T* to, const Raw& raw, int n) {
  memcpy(to, &raw, n * sizeof(T));
}

DEVICE Ints widest_in_block(Ints x) {
  UNROLL for (int offset = WIDTH / 2; offset; offset /= 2) {
#if defined(__clang__)
    Ints other;
    UNROLL for (int l = 0; l < WIDTH; l++) other[l] = x[l ^ offset];
#else  // GCC would move those lanes one by one.
    Ints other = __builtin_shuffle(x, (Ints)lane_numbers() ^ offset);
#endif
    x = greater(other, x);
  }
  return x;
}
