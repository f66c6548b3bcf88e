// The operations of language/formats.py. Codes and random bits stay integers as long as they can.
struct Codes {
  Ints part[PARTS];
  DEVICE operator V() const { EACH_PART(V, CONVERT(part[k], Floats)); }
};
DEVICE Codes load(const int8_t* from, Count n) {
  auto raw = load_raw<Chars>(from, n);
  EACH_PART(Codes, integers(raw.part[k]));
}
DEVICE Codes load(const uint8_t* from, Count n) {
  auto raw = load_raw<Bytes>(from, n);
  EACH_PART(Codes, integers(raw.part[k]));
}
template <class T> DEVICE void store(T* to, Count n, const Codes& x) {
  Parts<Chars> raw;
  UNROLL for (int k = 0; k < PARTS; k++) raw.part[k] = low_bytes(x.part[k]);
  store_raw(to, n, raw);
}

DEVICE V load_per_block(const float* from, uint64_t i, int n) {
  return spread(n > 0 ? from[i / BLOCK] : 0.0f);
}
DEVICE void store_per_block(float* to, uint64_t i, int n, const V& x) {
  if (n > 0 && i % BLOCK == 0) to[i / BLOCK] = lane(x.part[0], 0);
}

// As integers, sizes keep their order. One more in the exponent makes inf and NaN negative.
struct BlockMaximum {
  static constexpr uint32_t DOUBLED = 1 << 23;
  Ints most = Ints{} + (int32_t)DOUBLED;
  DEVICE void add(const V& values, int n) {
    V x = first_lanes(values, n);
    UNROLL for (int k = 0; k < PARTS; k++) {
      most = greater(most, (Ints)(bits_as<Words>(x.part[k]) + DOUBLED));
    }
  }
  DEVICE V take() {
    Floats widest = bits_as<Floats>((Words)widest_in_block(most) - DOUBLED);
    *this = BlockMaximum();
    EACH_PART(V, widest);
  }
};

struct Noise {
  Words part[PARTS];
  DEVICE operator V() const { EACH_PART(V, CONVERT((Ints)(part[k] >> 12), Floats) * 0x1p-20f); }
};
DEVICE uint32_t hashed(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x297A2D39u;
  return bits ^ bits >> 16;
}
struct NoiseSource {
  uint32_t stride;
  Words first;
  DEVICE NoiseSource(uint32_t seed, int64_t start) : stride(hashed(seed ^ 0x2C1B3C6Du)) {
    first = (lane_numbers() + (uint32_t)start) * stride + hashed(seed);
  }
  DEVICE Noise at(int64_t i) const {
    EACH_PART(Noise, first + (uint32_t)(i + k * WIDTH) * stride);
  }
};

template <int DROPPED> DEVICE Floats stochastic(Floats x, Words noise) {
  Words rounded = (bits_as<Words>(x) + (noise >> (32 - DROPPED))) & ~0u << DROPPED;
  return bits_as<Floats>(x != x ? Words{} + 0x7FC00000u : rounded);  // A NaN that no carry spoils.
}
DEVICE V op_stochastic_bfloat16(const V& x, const Noise& noise) {
  EACH_PART(V, stochastic<16>(x.part[k], noise.part[k]));
}
DEVICE V op_stochastic_24_bits(const V& x, const Noise& noise) {
  EACH_PART(V, stochastic<8>(x.part[k], noise.part[k]));
}
DEVICE V op_first_bytes(const V& x) {
  EACH_PART(V, bits_as<Floats>((bits_as<Words>(x.part[k]) + 0x8000u) & 0xFFFF0000u));
}
DEVICE Codes op_third_byte(const V& x) { EACH_PART(Codes, bits_as<Ints>(x.part[k]) >> 8); }
DEVICE Floats part_with_third_byte(Floats nearest, Ints byte) {
  Ints beyond = greater((Ints)((Words)byte << 8), Ints{} - 0x7FFF);
  return bits_as<Floats>(bits_as<Words>(nearest) + (Words)(nearest == 0 ? Ints{} : beyond));
}
DEVICE V op_with_third_byte(const V& nearest, const Codes& byte) {
  EACH_PART(V, part_with_third_byte(nearest.part[k], byte.part[k]));
}

// A code is the low bits of what is left of a float without 20 bits of its mantissa.
constexpr float TOP = 1.875f, SIGNED_OFFSET = 0x1p-15f, UNSIGNED_OFFSET = 0x1p-31f;
constexpr uint32_t SIGN = 0x80000000u;
DEVICE Words code_of(Floats size, float offset, Words noise) {
  return (bits_as<Words>(lesser_or_second(size + offset, splat(TOP))) + (noise >> 12)) >> 20;
}
DEVICE Ints part_packed_int8(Floats x, Words noise) {
  // The offset's exponent leaves the top bit of the byte set.
  return (Ints)(code_of(part_abs(x), SIGNED_OFFSET, noise) ^ (~bits_as<Words>(x) & SIGN) >> 24);
}
DEVICE Ints part_packed_uint8(Floats x, Words noise) {
  Ints first = Ints{} + (bits_as<int32_t>(UNSIGNED_OFFSET) >> 20) + 1;
  return greater((Ints)code_of(x, UNSIGNED_OFFSET, noise), lesser(bits_as<Ints>(x), first));
}
DEVICE Floats part_unpacked_int8(Words code) {
  const uint32_t offset = bits_as<uint32_t>(SIGNED_OFFSET);
  Words moved = (code << 20 & (SIGN | 0x7F00000u)) | offset;
  return bits_as<Floats>(moved) - bits_as<Floats>(moved & (SIGN | offset));
}
DEVICE Floats part_unpacked_uint8(Words code) {
  return bits_as<Floats>(code << 20 | bits_as<uint32_t>(UNSIGNED_OFFSET)) - UNSIGNED_OFFSET;
}
DEVICE Codes op_packed_int8(const V& x, const Noise& noise) {
  EACH_PART(Codes, part_packed_int8(x.part[k], noise.part[k]));
}
DEVICE Codes op_packed_uint8(const V& x, const Noise& noise) {
  EACH_PART(Codes, part_packed_uint8(x.part[k], noise.part[k]));
}
DEVICE V op_unpacked_int8(const Codes& x) { EACH_PART(V, part_unpacked_int8((Words)x.part[k])); }
DEVICE V op_unpacked_uint8(const Codes& x) { EACH_PART(V, part_unpacked_uint8((Words)x.part[k])); }

DEVICE V op_binade(const V& x, const V& least) {
  EACH_PART(V, bits_as<Floats>(greater(bits_as<Ints>(x.part[k]) & 0x7F800000, bits_as<Ints>(least.part[k]))));
}
DEVICE V op_inverse_of_binade(const V& x) {
  EACH_PART(V, bits_as<Floats>(0x7F000000u - bits_as<Words>(x.part[k])));
}
