// What a user's kernel has beside the driver's prelude. All of it is public, which nothing in
// portable/source is. The types are structs, so that arithmetic on their bits does not compile.

typedef struct {
  unsigned short bits;
} tenon_float16;

typedef struct {
  unsigned short bits;
} tenon_bfloat16;

TENON_FUNCTION float tenon_bits_to_float(unsigned int bits) {
  union {
    unsigned int bits;
    float value;
  } both = {bits};
  return both.value;
}

TENON_FUNCTION unsigned int tenon_float_to_bits(float value) {
  union {
    float value;
    unsigned int bits;
  } both = {value};
  return both.bits;
}

TENON_FUNCTION float tenon_bfloat16_to_float(tenon_bfloat16 value) {
  return tenon_bits_to_float((unsigned int)value.bits << 16);
}

TENON_FUNCTION tenon_bfloat16 tenon_float_to_bfloat16(float value) {
  tenon_bfloat16 made;
#ifdef TENON_TO_BFLOAT16
  made.bits = TENON_TO_BFLOAT16(value);
#else
  const unsigned int bits = tenon_float_to_bits(value);
  made.bits = value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
#endif
  return made;
}

// These two do no arithmetic on subnormal floats, which a device may flush.
TENON_FUNCTION float tenon_float16_to_float(tenon_float16 value) {
#ifdef TENON_FROM_FLOAT16
  return TENON_FROM_FLOAT16(value.bits);
#else
  const unsigned int size = value.bits & 0x7fffu, sign = (value.bits & 0x8000u) << 16;
  const unsigned int normal = (size << 13) + (size >= 0x7c00u ? 0x70000000u : 0x38000000u);
  const unsigned int subnormal = tenon_float_to_bits((float)(int)size * 5.9604644775390625e-8f);
  return tenon_bits_to_float((size >= 0x400u ? normal : subnormal) | sign);
#endif
}

TENON_FUNCTION tenon_float16 tenon_float_to_float16(float value) {
  tenon_float16 made;
#ifdef TENON_TO_FLOAT16
  made.bits = TENON_TO_FLOAT16(value);
#else
  const unsigned int bits = tenon_float_to_bits(value), size = bits & 0x7fffffffu;
  const unsigned int normal = (size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13;
  // A float16's smallest step is a float's step just above one half.
  const unsigned int small = tenon_float_to_bits(tenon_bits_to_float(size) + 0.5f) - 0x3f000000u;
  const unsigned int finite = size >= 0x38800000u ? normal : small;
  const unsigned int code = size > 0x7f800000u ? 0x7e00u : size >= 0x477ff000u ? 0x7c00u : finite;
  made.bits = code | (bits >> 16 & 0x8000u);
#endif
  return made;
}
