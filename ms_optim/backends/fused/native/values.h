// The language's operations, on scalars and on the run of elements that one thread holds.
constexpr int LANES = WIDTH * PARTS;

template <class T> struct Parts { T part[PARTS]; };
typedef Parts<Floats> V;
typedef Parts<Truths> M;

#define EACH_PART(type, expression)                                    \
  type result;                                                         \
  UNROLL for (int k = 0; k < PARTS; k++) result.part[k] = expression;  \
  return result

DEVICE V spread(float x) { EACH_PART(V, splat(x)); }
DEVICE M spread(bool x) { EACH_PART(M, splat(x)); }

// The functions that no vector instruction has.
#define BY_LANE(name) DEVICE Floats lanes_##name(Floats x) { EACH_LANE(MATH(name##f)(lane(x, l))); }
BY_LANE(exp) BY_LANE(log) BY_LANE(cos) BY_LANE(sin) BY_LANE(tanh)
DEVICE Floats lanes_pow(Floats x, Floats y) { EACH_LANE(MATH(powf)(lane(x, l), lane(y, l))); }

#define UNARY(name, scalar, lanes)                                       \
  DEVICE double op_##name(double x) { return scalar; }                   \
  DEVICE Floats part_##name(Floats x) { return lanes; }                  \
  DEVICE V op_##name(const V& x) { EACH_PART(V, part_##name(x.part[k])); }
#define BINARY(name, Scalar, Part, Whole, expression)                    \
  DEVICE Scalar op_##name(double x, double y) { return expression; }     \
  DEVICE Part part_##name(Floats x, Floats y) { return expression; }     \
  DEVICE Whole op_##name(const V& x, const V& y) {                       \
    EACH_PART(Whole, part_##name(x.part[k], y.part[k]));                 \
  }

UNARY(neg, -x, -x)
UNARY(abs, MATH(fabs)(x), bits_as<Floats>(bits_as<Words>(x) & 0x7FFFFFFFu))
UNARY(sqrt, MATH(sqrt)(x), lanes_sqrt(x))
UNARY(floor, MATH(floor)(x), lanes_floor(x))
UNARY(exp, MATH(exp)(x), lanes_exp(x))
UNARY(log, MATH(log)(x), lanes_log(x))
UNARY(cos, MATH(cos)(x), lanes_cos(x))
UNARY(sin, MATH(sin)(x), lanes_sin(x))
UNARY(tanh, MATH(tanh)(x), lanes_tanh(x))
BINARY(add, double, Floats, V, x + y)
BINARY(sub, double, Floats, V, x - y)
BINARY(mul, double, Floats, V, x * y)
BINARY(div, double, Floats, V, x / y)
BINARY(max, double, Floats, V, x != x ? x : x > y ? x : y)
BINARY(min, double, Floats, V, x != x ? x : x < y ? x : y)
BINARY(lt, bool, Truths, M, x < y)
BINARY(le, bool, Truths, M, x <= y)
BINARY(eq, bool, Truths, M, x == y)

DEVICE bool op_and(bool x, bool y) { return x && y; }
DEVICE bool op_or(bool x, bool y) { return x || y; }
DEVICE bool op_not(bool x) { return !x; }
DEVICE M op_and(const M& x, const M& y) { EACH_PART(M, x.part[k] & y.part[k]); }
DEVICE M op_or(const M& x, const M& y) { EACH_PART(M, x.part[k] | y.part[k]); }
DEVICE M op_not(const M& x) { EACH_PART(M, truth_not(x.part[k])); }
DEVICE double op_where(bool c, double x, double y) { return c ? x : y; }
DEVICE V op_where(bool c, const V& x, const V& y) { EACH_PART(V, c ? x.part[k] : y.part[k]); }
DEVICE V op_where(const M& c, const V& x, const V& y) {
  EACH_PART(V, c.part[k] ? x.part[k] : y.part[k]);
}

DEVICE double op_pow(double x, double y) { return MATH(pow)(x, y); }
DEVICE V op_pow(const V& x, const V& y) { EACH_PART(V, lanes_pow(x.part[k], y.part[k])); }
// Exponents that rules take as settings are nearly always one of these, and pow is slow.
DEVICE V op_pow(const V& x, float y) {
  if (y == 0.5f) return op_sqrt(x);
  if (y == -0.5f) return op_div(spread(1.0f), op_sqrt(x));
  return y == 1.0f ? x : op_pow(x, spread(y));
}

// How each dtype lies in memory.
template <class T> struct Format;
template <> struct Format<float> {
  typedef Floats Raw;
  static DEVICE Floats widen(Raw x) { return x; }
  static DEVICE Raw narrow(Floats x) { return x; }
};
template <> struct Format<float16> {
  typedef Shorts Raw;
  static DEVICE Floats widen(Raw x) { return from_float16(x); }
  static DEVICE Raw narrow(Floats x) { return to_float16(x); }
};
DEVICE Floats nearest_bfloat16(Floats x) {
  Words bits = bits_as<Words>(x), nearest = bits + 0x7FFFu + (bits >> 16 & 1u);
  return bits_as<Floats>((x != x ? bits | 0x400000u : nearest) & 0xFFFF0000u);
}
template <> struct Format<bfloat16> {
  typedef Shorts Raw;
  static DEVICE Floats widen(Raw x) { return from_bfloat16(x); }
  static DEVICE Raw narrow(Floats x) { return low_shorts(bits_as<Words>(nearest_bfloat16(x)) >> 16); }
};
// For values that are rounded already.
struct exact_bfloat16 { uint16_t bits; };
template <> struct Format<exact_bfloat16> {
  typedef Shorts Raw;
  static DEVICE Raw narrow(Floats x) { return low_shorts(bits_as<Words>(x) >> 16); }
};
template <> struct Format<int8_t> {
  typedef Chars Raw;
  static DEVICE Raw narrow(Floats x) { return low_bytes(CONVERT(x, Ints)); }
};

// `n` elements, which is LANES but at a tensor's end; the other lanes read as zero.
template <class Raw, class T> DEVICE Parts<Raw> load_raw(const T* from, Count n) {
  Parts<Raw> raw = {};
  if (is_whole(from, n)) read_whole(raw, from);
  else read_some(raw, from, n);
  return raw;
}
template <class Raw, class T> DEVICE void store_raw(T* to, Count n, const Parts<Raw>& raw) {
  if (is_whole(to, n)) write_whole(to, raw);
  else write_some(to, raw, n);
}

template <class T> DEVICE V load(const T* from, Count n) {
  auto raw = load_raw<typename Format<T>::Raw>(from, n);
  EACH_PART(V, Format<T>::widen(raw.part[k]));
}
template <class T> DEVICE void store(T* to, Count n, const V& x) {
  Parts<typename Format<T>::Raw> raw;
  UNROLL for (int k = 0; k < PARTS; k++) raw.part[k] = Format<T>::narrow(x.part[k]);
  store_raw(to, n, raw);
}

template <class T> DEVICE V op_round(const V& x) {
  EACH_PART(V, Format<T>::widen(Format<T>::narrow(x.part[k])));
}
template <> DEVICE V op_round<bfloat16>(const V& x) { EACH_PART(V, nearest_bfloat16(x.part[k])); }
template <class T> DEVICE double op_round(double x) {
  return lane(op_round<T>(spread((float)x)).part[0], 0);
}

// Lanes past a tensor's end hold whatever the rule makes of zeros, which may be NaN.
DEVICE V first_lanes(const V& x, int n) {
  if (n == LANES) return x;
  EACH_PART(V, CONVERT(lane_numbers(), Ints) + k * WIDTH < n ? x.part[k] : splat(0.0f));
}

struct Sum {
  WideSum lanes;
  DEVICE void add(const V& left, const V& right, int n) {
    V x = first_lanes(left, n), y = first_lanes(right, n);
    UNROLL for (int k = 0; k < PARTS; k++) lanes.add(x.part[k], y.part[k]);
  }
  DEVICE void add(double left, double right) { lanes.add_one(left * right); }
  DEVICE double own() const { return lanes.total(); }
};
