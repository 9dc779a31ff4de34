// What the checks of the kernels that take indices share. Each runs with good and with bad ones.
#ifndef TENON_SDK_CONFORMANCE_KERNELS_INDEXING_H_
#define TENON_SDK_CONFORMANCE_KERNELS_INDEXING_H_

#include "sdk/conformance/test_case.h"

namespace tenon::conformance {

enum class Indices { kGood, kBad };

// `good`, but for one of `count` elements, which is just or far outside [low, size).
inline Values WithBadIndex(TestCase& test, const Values& good, int64_t count, int64_t low,
                           int64_t size) {
  const int64_t where = test.Between(0, count - 1),
                bad = test.Pick({size, low - 1, size + (1 << 30)});
  test.Note("bad index ", bad);
  return [=](int64_t i) { return i == where ? Number(bad) : good(i); };
}

inline TenonStatus StatusFor(Indices indices) {
  return indices == Indices::kBad ? TENON_BAD_INDEX : TENON_OK;
}

inline Checks IndexChecks(const std::string& name,
                          const std::function<void(Indices, TestCase&)>& body) {
  return {KernelCheck(name, 120, std::bind_front(body, Indices::kGood)),
          KernelCheck(name + ".reports_bad_index", 12, std::bind_front(body, Indices::kBad))};
}

// The arguments of a random call of gather or scatter.
struct IndexCall {
  // The element of `table` that goes with element i of `values`.
  int64_t TableIndex(int64_t i) const {
    const int64_t size = table->sizes[dim];
    Shape at = Coordinates(i, index->sizes);
    at[dim] = (static_cast<int64_t>(index->real(i)) + size) % size;
    return IndexOf(at, table->sizes);
  }
  TenonIndex Arguments() const { return {0, table, index, values, dim, wrap, accumulate}; }

  const Tensor *table, *index, *values;
  int32_t dim, wrap, accumulate;
};

// Which of the two tensors the kernel writes: gather writes the values, and scatter the table.
enum class Written { kValues, kTable };

inline IndexCall AnyIndexCall(Written written, Indices indices, TestCase& test) {
  const bool scatters = written == Written::kTable, bad = indices == Indices::kBad;
  const TenonDtype dtype = test.AnyDtype();
  const int32_t wrap = test.OneIn(2), accumulate = scatters && test.OneIn(2);
  Shape shape = test.AnyShape(1), table_shape = shape;
  const int dim = test.Between(0, std::ssize(shape) - 1);
  for (int i = 0; i < 2; ++i)
    table_shape[test.Between(0, std::ssize(shape) - 1)] += test.Between(0, 1);
  const int64_t size = table_shape[dim] = test.Between(1, shape[dim] + 2), low = wrap ? -size : 0;
  if (scatters && !bad && test.OneIn(12)) shape[dim] = 0;
  test.Note("dim ", dim, ", wrap ", wrap, ", accumulate ", accumulate);

  const TenonDtype index_dtype = test.Pick({TENON_INT32, TENON_INT64});
  const Values good = test.Integers(low, size - 1);
  const Tensor* index =
      bad ? test.Out("index", shape, index_dtype, WithBadIndex(test, good, Count(shape), low, size))
          : test.In("index", shape, index_dtype, good);
  // Small integers sum exactly in any order.
  const Values data = accumulate ? test.Integers(-1, 1) : test.AnyValues(dtype);
  const Tensor* table = scatters ? test.Out("table", table_shape, dtype, data)
                                 : test.In("table", table_shape, dtype, data);
  const Tensor* values =
      scatters ? test.In("values", shape, dtype, data) : test.Out("values", shape, dtype);
  return {table, index, values, dim, wrap, accumulate};
}

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_KERNELS_INDEXING_H_
