// Plain loops, since ATen's operators would allocate for mixed dtypes, and would start a team of
// threads for each piece.
#include "distributed/transport/gloo/fold.h"

#include <c10/util/Exception.h>
#include <tenon/driver.h>

#include <type_traits>
#include <utility>

namespace tenon {
namespace {

template <int32_t kOp, typename T>
T Combine(T a, T b) {
  // Unsigned integers wrap, where signed ones would overflow.
  using Ring = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if constexpr (kOp == TENON_PRODUCT) return static_cast<T>(Ring(a) * Ring(b));
  // A NaN on either side wins.
  const bool is_nan = a != a;  // NOLINT(misc-redundant-expression): T need not be a built-in type.
  if constexpr (kOp == TENON_MIN) return a < b || is_nan ? a : b;
  if constexpr (kOp == TENON_MAX) return a > b || is_nan ? a : b;
  if constexpr (kOp == TENON_BAND) return a & b;
  if constexpr (kOp == TENON_BOR) return a | b;
  if constexpr (kOp == TENON_BXOR) return a ^ b;
  return static_cast<T>(Ring(a) + Ring(b));
}

template <typename T, typename Total, int32_t kOp, bool kFirst>
void Take(void* total, const void* piece, size_t bytes, double factor) {
  Total* __restrict const totals = static_cast<Total*>(total);
  const T* __restrict const values = static_cast<const T*>(piece);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    auto value = static_cast<Total>(values[i]);  // NOLINT(bugprone-signed-char-misuse): a number.
    if constexpr (kOp == TENON_PREMUL_SUM) value *= static_cast<Total>(factor);
    totals[i] = kFirst ? value : Combine<kOp>(totals[i], value);
  }
}

template <typename T, typename Total, bool kAverage>
void Finish(void* result, const void* total, size_t bytes, int world) {
  T* __restrict const results = static_cast<T*>(result);
  const Total* __restrict const totals = static_cast<const Total*>(total);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    results[i] = static_cast<T>(kAverage ? totals[i] / static_cast<Total>(world) : totals[i]);
  }
}

template <typename T, typename Total, int32_t kOp>
// NOLINTNEXTLINE(bugprone-sizeof-expression): the two types may be the same.
constexpr Fold kFold = {sizeof(T), sizeof(Total) / sizeof(T), Take<T, Total, kOp, true>,
                        Take<T, Total, kOp, false>, Finish<T, Total, kOp == TENON_AVG>};

template <typename T, typename Total, int32_t... kOps>
const Fold* Among(int32_t op) {
  const Fold* found = nullptr;
  ((found = op == kOps ? &kFold<T, Total, kOps> : found), ...);
  return found;
}

template <typename T, typename Total = float>
const Fold* ForFloats(int32_t op) {
  return Among<T, Total, TENON_SUM, TENON_AVG, TENON_PREMUL_SUM, TENON_PRODUCT, TENON_MIN,
               TENON_MAX>(op);
}

template <typename T>
const Fold* ForIntegers(int32_t op) {
  using Total = std::conditional_t<sizeof(T) == 1, int32_t, int64_t>;
  if (op == TENON_AVG) return &kFold<T, Total, TENON_AVG>;
  if (op == TENON_MIN || op == TENON_MAX) return Among<T, T, TENON_MIN, TENON_MAX>(op);
  using Bits = std::make_unsigned_t<T>;
  return Among<Bits, Bits, TENON_SUM, TENON_PRODUCT, TENON_BAND, TENON_BOR, TENON_BXOR>(op);
}

const Fold* ForBools(int32_t op) {
  const bool all = op == TENON_PRODUCT || op == TENON_MIN || op == TENON_BAND;
  return ForIntegers<uint8_t>(op == TENON_BXOR ? op : all ? TENON_MIN : TENON_MAX);
}

constexpr std::pair<c10::ScalarType, const Fold* (*)(int32_t)> kFolds[] = {
    {c10::kFloat, ForFloats<float>},
    {c10::kDouble, ForFloats<double, double>},
    {c10::kHalf, ForFloats<c10::Half>},
    {c10::kBFloat16, ForFloats<c10::BFloat16>},
    {c10::kFloat8_e4m3fn, ForFloats<c10::Float8_e4m3fn>},
    {c10::kFloat8_e4m3fnuz, ForFloats<c10::Float8_e4m3fnuz>},
    {c10::kFloat8_e5m2, ForFloats<c10::Float8_e5m2>},
    {c10::kFloat8_e5m2fnuz, ForFloats<c10::Float8_e5m2fnuz>},
    {c10::kFloat8_e8m0fnu, ForFloats<c10::Float8_e8m0fnu>},
    {c10::kChar, ForIntegers<int8_t>},
    {c10::kShort, ForIntegers<int16_t>},
    {c10::kInt, ForIntegers<int32_t>},
    {c10::kLong, ForIntegers<int64_t>},
    {c10::kByte, ForIntegers<uint8_t>},
    {c10::kUInt16, ForIntegers<uint16_t>},
    {c10::kUInt32, ForIntegers<uint32_t>},
    {c10::kUInt64, ForIntegers<uint64_t>},
    {c10::kBool, ForBools},
};

}  // namespace

Fold Fold::For(c10::ScalarType dtype, int32_t reduction) {
  const Fold* fold = nullptr;
  for (const auto& [real, choose] : kFolds) {
    if (real == c10::toRealValueType(dtype)) fold = choose(reduction);
  }
  TORCH_CHECK_TYPE(fold, "Gloo cannot reduce ", dtype, " values.");
  return *fold;
}

}  // namespace tenon
