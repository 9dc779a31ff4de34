// What every program starts with: types, and access to tensors of any dtype.
//
// The sources here are in the subset of OpenCL C and CUDA C++ that tenon/ext/compile.h describes.
// portable/general/program.h writes the macros that they do not define.

typedef long i64;
typedef unsigned long u64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;
typedef signed char i8;

#define MOST_I64 0x7fffffffffffffffL

// The values of TenonDtype.
#define DT_BOOL 1
#define DT_UINT8 2
#define DT_INT8 3
#define DT_INT16 4
#define DT_INT32 5
#define DT_INT64 6
#define DT_FLOAT16 7
#define DT_BFLOAT16 8
#define DT_FLOAT32 9
#define DT_FLOAT64 10
#define DT_FLOAT8_E4M3 13
#define DT_FLOAT8_E5M2 14

// T is the type of the arithmetic.
#define FLOATING (T_DTYPE != DT_INT64)
#if T_DTYPE == DT_FLOAT64
typedef double T;
#define R(literal) (literal)
#elif T_DTYPE == DT_FLOAT32
typedef float T;
#define R(literal) (literal##f)
#else
typedef i64 T;
#endif

// ---- The kernel's arguments, and its place in the launch

typedef struct {
  i64 at[WORD_COUNT];
} Words;

#define MEMORY(name) TENON_GLOBAL char* name
#define KERNEL TENON_KERNEL void tenon_main(MEMORIES const Words words)
#define W(number) words.at[number]
#define BODY TENON_FUNCTION void body(PARAMETERS)

#define GROUP_SIZE TENON_GROUP_SIZE
#define SERIAL (GROUP_SIZE == 1)
#define GROUP ((i64)TENON_GROUP)
#if SERIAL
#define ITEM 0
#define BARRIER()
#else
#define ITEM ((int)TENON_ITEM)
#define BARRIER() TENON_BARRIER()
#endif

#define UNROLL _Pragma("unroll")

TENON_FUNCTION i64 least(i64 a, i64 b) { return a < b ? a : b; }
TENON_FUNCTION i64 greatest(i64 a, i64 b) { return a > b ? a : b; }

// Neither is negative. Many devices divide 64 bits several times as slowly as 32.
TENON_FUNCTION i64 quotient(i64 a, i64 b) {
  return (a | b) >> 32 == 0 ? (i64)((u32)a / (u32)b) : a / b;
}

#if defined(FEW_ELEMENTS)
#define OUTER_PLACE(index, size) ((i64)((u32)(index) / (u32)(size)))
#else
#define OUTER_PLACE quotient
#endif

// Adds to at[k] the offset of element `index` of some loops, for each operand k that moves, and
// sets `inner` to its place in the innermost. From that one outwards, each loop's words are its
// size and then its strides. The innermost's strides are `steps` instead.
#define DECODE(at, inner, index, rank, first, steps)                            \
  {                                                                             \
    i64 rest = (rank) == 1 ? 0 : OUTER_PLACE(index, W(first));                  \
    inner = (index) - rest * W(first);                                          \
    UNROLL for (int k = 0; k < MOVING; ++k) at[k] += inner * steps[k];          \
    UNROLL for (int d = 1; d < (rank); ++d) {                                   \
      const int word = (first) + 1 + (d - 1) * (MOVING + 1);                    \
      const i64 outer = d == (rank) - 1 ? 0 : OUTER_PLACE(rest, W(word));       \
      const i64 place = rest - outer * W(word);                                 \
      UNROLL for (int k = 0; k < MOVING; ++k) at[k] += place * W(word + 1 + k); \
      rest = outer;                                                             \
    }                                                                           \
  }

typedef struct {
  i64 at[3];
} Triple;

TENON_FUNCTION Triple triple(i64 a, i64 b, i64 c) {
  const Triple made = {{a, b, c}};
  return made;
}

// ---- Conversions

typedef union {
  float value;
  u32 bits;
} FloatBits;

TENON_FUNCTION float float_of_bits(u32 bits) {
  FloatBits both;
  both.bits = bits;
  return both.value;
}

TENON_FUNCTION u32 bits_of_float(float value) {
  FloatBits both;
  both.value = value;
  return both.bits;
}

#if T_DTYPE == DT_FLOAT64
typedef union {
  double value;
  i64 bits;
} DoubleBits;
#endif

// The T that a word holds.
TENON_FUNCTION T number(i64 word) {
#if T_DTYPE == DT_FLOAT64
  DoubleBits both;
  both.bits = word;
  return both.value;
#elif T_DTYPE == DT_FLOAT32
  return float_of_bits((u32)word);
#else
  return word;
#endif
}

// These four need no `half` type, and no arithmetic on subnormal floats, which a device may flush.
TENON_FUNCTION float from_bfloat16(u32 code) { return float_of_bits(code << 16); }

TENON_FUNCTION u16 to_bfloat16(float value) {
#ifdef TENON_TO_BFLOAT16
  return TENON_TO_BFLOAT16(value);
#else
  const u32 bits = bits_of_float(value);
  return (u16)(value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
#endif
}

TENON_FUNCTION float from_float16(u32 code) {
#ifdef TENON_FROM_FLOAT16
  return TENON_FROM_FLOAT16((u16)code);
#else
  const u32 size = code & 0x7fffu;
  const u32 normal = (size << 13) + (size >= 0x7c00u ? 0x70000000u : 0x38000000u);
  const u32 subnormal = bits_of_float((float)(int)size * 5.9604644775390625e-8f);
  return float_of_bits((size >= 0x400u ? normal : subnormal) | (code & 0x8000u) << 16);
#endif
}

TENON_FUNCTION u16 to_float16(float value) {
#ifdef TENON_TO_FLOAT16
  return TENON_TO_FLOAT16(value);
#else
  const u32 bits = bits_of_float(value), size = bits & 0x7fffffffu;
  const u32 normal = (size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13;
  // A float16's smallest step is a float's step just above one half.
  const u32 subnormal = bits_of_float(float_of_bits(size) + 0.5f) - 0x3f000000u;
  const u32 finite = size >= 0x38800000u ? normal : subnormal;
  const u32 code = size > 0x7f800000u ? 0x7e00u : size >= 0x477ff000u ? 0x7c00u : finite;
  return (u16)(code | (bits >> 16 & 0x8000u));
#endif
}

// Only a program that is given such a tensor has these, so the others compile and run no slower.
#ifdef USES_FLOAT8
TENON_FUNCTION float from_float8_e5m2(u32 code) { return from_float16(code << 8); }

TENON_FUNCTION float from_float8_e4m3(u32 code) {
  const u32 size = code & 0x7fu;
  const u32 normal = size == 0x7fu ? 0x7ff00000u : (size << 20) + 0x3c000000u;
  const u32 subnormal = bits_of_float((float)(int)size * 0.001953125f);
  return float_of_bits((size >= 8u ? normal : subnormal) | (code & 0x80u) << 24);
}

// `cut` bits of the fraction go. The code of all that is too large is `top`.
TENON_FUNCTION u8 to_float8(float value, int cut, u32 bias, u32 top) {
  const u32 bits = bits_of_float(value), size = bits & 0x7fffffffu;
  const u32 half_step = (1u << (cut - 1)) - 1u + (size >> cut & 1u);
  const u32 normal = (size - ((127u - bias) << 23) + half_step) >> cut;
  // A float's step just above this is the smallest step of the 8 bits.
  const u32 anchor = (128u - bias + cut) << 23;
  const u32 subnormal = bits_of_float(float_of_bits(size) + float_of_bits(anchor)) - anchor;
  const u32 rounded = size >= (128u - bias) << 23 ? normal : subnormal;
  const u32 code = size > 0x7f800000u ? 0x7fu : rounded > top ? top : rounded;
  return (u8)(code | (bits >> 24 & 0x80u));
}

TENON_FUNCTION u8 to_float8_e4m3(float value) { return to_float8(value, 20, 7u, 0x7eu); }
TENON_FUNCTION u8 to_float8_e5m2(float value) { return to_float8(value, 21, 15u, 0x7cu); }
#endif

// What `value` becomes in an integer dtype. It leaves floats alone.
TENON_FUNCTION T narrow(T value, int dtype) {
#if FLOATING
  return value;
#else
  if (dtype == DT_BOOL) return value != 0;
  if (dtype == DT_UINT8) return value & 0xff;
  const int unused = dtype == DT_INT8 ? 56 : dtype == DT_INT16 ? 48 : dtype == DT_INT32 ? 32 : 0;
  return (i64)((u64)value << unused) >> unused;
#endif
}

// ---- Tensors

// An element. Where `dtype` is a constant, the compiler drops the other cases below.
typedef struct {
  TENON_GLOBAL char* base;
  i64 at;
  int dtype;
} Ref;

TENON_FUNCTION Ref ref(TENON_GLOBAL char* base, i64 dtype, i64 at) {
  const Ref made = {base, at, (int)dtype};
  return made;
}

#define ELEMENT(type) ((TENON_GLOBAL type*)r.base)[r.at + i]

// These reach the element `i` places after `r`. The first two are for whole dtypes.
TENON_FUNCTION i64 get_long(Ref r, i64 i) {
  if (r.dtype == DT_INT64) return ELEMENT(i64);
  if (r.dtype == DT_INT32) return ELEMENT(int);
  if (r.dtype == DT_INT16) return ELEMENT(short);
  if (r.dtype == DT_INT8) return ELEMENT(i8);
  return r.dtype == DT_BOOL ? ELEMENT(u8) != 0 : ELEMENT(u8);
}

TENON_FUNCTION void put_long(Ref r, i64 i, i64 value) {
  if (r.dtype == DT_INT64) {
    ELEMENT(i64) = value;
  } else if (r.dtype == DT_INT32) {
    ELEMENT(int) = (int)value;
  } else if (r.dtype == DT_INT16) {
    ELEMENT(short) = (short)value;
  } else {
    ELEMENT(u8) = r.dtype == DT_BOOL ? value != 0 : (u8)value;
  }
}

TENON_FUNCTION T get(Ref r, i64 i) {
  if (r.dtype == DT_FLOAT32) return (T)ELEMENT(float);
  if (r.dtype <= DT_INT64) return (T)get_long(r, i);
#if HAS_FLOAT64
  if (r.dtype == DT_FLOAT64) return (T)ELEMENT(double);
#endif
#ifdef USES_FLOAT8
  if (r.dtype == DT_FLOAT8_E4M3) return (T)from_float8_e4m3(ELEMENT(u8));
  if (r.dtype == DT_FLOAT8_E5M2) return (T)from_float8_e5m2(ELEMENT(u8));
#endif
  return (T)(r.dtype == DT_FLOAT16 ? from_float16(ELEMENT(u16)) : from_bfloat16(ELEMENT(u16)));
}

TENON_FUNCTION void put(Ref r, i64 i, T value) {
  if (r.dtype == DT_FLOAT32) {
    ELEMENT(float) = (float)value;
  } else if (r.dtype <= DT_INT64) {
    put_long(r, i, r.dtype == DT_BOOL ? value != 0 : (i64)value);
#if HAS_FLOAT64
  } else if (r.dtype == DT_FLOAT64) {
    ELEMENT(double) = (double)value;
#endif
#ifdef USES_FLOAT8
  } else if (r.dtype == DT_FLOAT8_E4M3) {
    ELEMENT(u8) = to_float8_e4m3((float)value);
  } else if (r.dtype == DT_FLOAT8_E5M2) {
    ELEMENT(u8) = to_float8_e5m2((float)value);
#endif
  } else {
    ELEMENT(u16) = r.dtype == DT_FLOAT16 ? to_float16((float)value) : to_bfloat16((float)value);
  }
}

// ---- Faults. portable/runtime/faults.h says how they reach the host.

typedef struct {
  TENON_GLOBAL i64* record;
  i64 stamp, kind;
} Fault;

TENON_FUNCTION Fault fault_site(TENON_GLOBAL char* memory, i64 offset, i64 stamp, i64 kind) {
  const Fault made = {(TENON_GLOBAL i64*)(memory + offset), stamp, kind};
  return made;
}

// Items that race here differ only in their numbers, and any of theirs will do.
TENON_FUNCTION void report(Fault fault, i64 first, i64 second) {
  if (fault.record[0] == fault.stamp) return;
  fault.record[1] = fault.kind;
  fault.record[2] = first;
  fault.record[3] = second;
  fault.record[0] = fault.stamp;
}

// The index, counted from the start. One that is out of range is reported, and gives -1.
TENON_FUNCTION i64 checked(Fault fault, i64 index, i64 size, i64 wrap) {
  if (index < size && index >= (wrap ? -size : 0)) return index < 0 ? index + size : index;
  report(fault, index, size);
  return -1;
}

// A GPU's item waits for a load only when it uses the value, and must have several under way to
// keep the memory busy. No compiler may move a load ahead of a store, so kernels fill AHEAD of
// these before they run the code for any.
#if defined(FIELDS)
typedef struct {
  FIELDS;
} Loaded;
#endif
