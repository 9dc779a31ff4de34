#include "ops/named/shapes.h"

#include <c10/util/generic_math.h>

#include <algorithm>
#include <deque>

#include "device/core_services.h"
#include "device/driver/dtypes.h"
#include "device/driver/loader.h"
#include "ops/named/lent.h"

struct TenonSizeValue {
  std::optional<c10::SymInt> value;  // Empty if it is unknown.
};

namespace tenon {
namespace {

using c10::SymInt;

class Question final : public ArgumentList {
 public:
  Question(const NamedKernelEntry& kernel, c10::function_ref<std::optional<SymInt>()> unknown,
           Shapes& shapes)
      : kernel_(kernel), unknown_(unknown), shapes_(shapes) {
    shapes.assign(kernel.schema.returns().size(), {});
  }

  // False if the driver declines.
  bool Ask() {
    sizes_.resize(count());
    const Self lent({.size = sizeof(TenonShapes),
                     .user_data = kernel_.extended.user_data,
                     .arguments = data(),
                     .sizes = sizes_.data(),
                     .count = count(),
                     .result =
                         [](const TenonShapes* self, int32_t index, TenonDtype dtype, int32_t rank,
                            const TenonSize* shape) {
                           return Self::Answer(
                               self, [&](Question& q) { q.Result(index, dtype, rank, shape); });
                         },
                     .constant = Reply<&Question::Constant, TenonSize, int64_t>,
                     .compute = Reply<&Question::Compute, TenonSize, int32_t, TenonSize, TenonSize>,
                     .unknown = Reply<&Question::Unknown, TenonSize>,
                     .compare = Reply<&Question::Compare, int32_t, TenonSize, TenonSize>,
                     .value = Reply<&Question::Value, int64_t, TenonSize>,
                     .fail = CoreServices()->fail},
                    this);
    const TenonStatus status = kernel_.extended.shapes(&lent);
    lent.ThrowIfFailed();
    if (status == TENON_DECLINED) return false;
    // Check would start the driver.
    TORCH_CHECK(status == TENON_OK, kernel_.schema.operator_name(), ": the ", LoadedDriver()->name,
                " driver reports: ", TakeFailure());
    for (size_t i = 0; i < shapes_.size(); ++i) {
      TORCH_CHECK(!shapes_[i].empty() || KindOf(i) != c10::TypeKind::TensorType, Blame(),
                  "did not describe result ", i);
    }
    return true;
  }

 private:
  using Self = Lent<TenonShapes, Question>;

  template <auto member, typename Value, typename... Parameters>
  static Value Reply(const TenonShapes* self, Parameters... parameters) {
    Value value{};
    Self::Answer(self, [&](Question& question) { value = (question.*member)(parameters...); });
    return value;
  }

  bool AddTensor(const at::Tensor& tensor, bool /*written*/) override {
    const std::optional<TenonDtype> dtype = ToDriverDtype(tensor.scalar_type());
    if (!dtype.has_value()) return false;
    const auto rank = static_cast<int32_t>(tensor.dim());
    return AppendSized(
        {.tensor = Keep(TenonTensor{.size = sizeof(TenonTensor), .dtype = *dtype, .rank = rank})},
        tensor.sym_sizes());
  }

  bool AddGenerator(const c10::IValue& /*generator*/) override { return Append({}); }

  bool AddSizes(const c10::IValue& value) override {
    std::vector<SymInt> values;
    for (const c10::IValue& each : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      values.push_back(each.toSymInt());
    }
    return AppendSized({.integer_count = std::ssize(values)}, values);
  }

  bool AppendSized(const TenonArgument& argument, c10::SymIntArrayRef values) {
    auto* sizes = Keep<TenonSize>(nullptr, values.size() + 1);
    std::ranges::transform(values, sizes, [&](const SymInt& value) { return New(value); });
    sizes_.resize(count());
    sizes_.push_back(sizes);
    return Append(argument);
  }

  std::string Blame() const {
    return c10::str(kernel_.schema.operator_name(), ": the driver's function of shapes ");
  }

  c10::TypeKind KindOf(size_t result) const {
    return kernel_.schema.returns()[result].type()->kind();
  }

  TenonSize New(std::optional<SymInt> value) {
    values_.push_back({std::move(value)});
    return &values_.back();
  }

  const std::optional<SymInt>& Read(TenonSize size) const {
    TORCH_CHECK(size != nullptr, Blame(), "used a size that is NULL");
    return size->value;
  }

  const SymInt& Known(TenonSize size) const {
    TORCH_CHECK(Read(size).has_value(), Blame(), "asked about a size that depends on the data");
    return *size->value;
  }

  TenonSize Constant(int64_t value) { return New(value); }
  TenonSize Unknown() { return New(unknown_()); }
  int64_t Value(TenonSize size) { return Known(size).guard_int(__FILE__, __LINE__); }

  int32_t Compare(TenonSize a, TenonSize b) {
    if (Known(a) == Known(b)) return 0;
    return Known(a) < Known(b) ? -1 : 1;
  }

  TenonSize Compute(int32_t operation, TenonSize first, TenonSize second) {
    TORCH_CHECK(operation >= TENON_SIZE_ADD && operation <= TENON_SIZE_MAX, Blame(),
                "asked for operation ", operation, ", which does not exist");
    if (!Read(first).has_value() || !Read(second).has_value()) return New(std::nullopt);
    const SymInt &a = Known(first), &b = Known(second);
    const std::optional<int64_t> x = a.maybe_as_int(), y = b.maybe_as_int();
    const bool numbers = x.has_value() && y.has_value();
    const auto checked = [&](bool overflows, const int64_t& result) {
      TORCH_CHECK(!overflows, Blame(), "made a size that overflows, from ", a, " and ", b);
      return New(result);
    };
    int64_t result = 0;
    switch (operation) {
      case TENON_SIZE_ADD:
        return numbers ? checked(__builtin_add_overflow(*x, *y, &result), result) : New(a + b);
      case TENON_SIZE_SUBTRACT:
        return numbers ? checked(__builtin_sub_overflow(*x, *y, &result), result) : New(a - b);
      case TENON_SIZE_MULTIPLY:
        return numbers ? checked(__builtin_mul_overflow(*x, *y, &result), result) : New(a * b);
      case TENON_SIZE_DIVIDE:
        TORCH_SYM_CHECK(b.sym_ne(0), Blame(), "divided by zero");
        // SymInt rounds symbols down, but numbers toward zero.
        return numbers ? New(c10::div_floor_integer(*x, *y)) : New(a / b);
      case TENON_SIZE_MIN:
        return New(a.min(b));
      default:
        return New(a.max(b));
    }
  }

  c10::ScalarType FromDriverDtype(TenonDtype dtype) const {
    for (int code = 0; code < c10::NumScalarTypes; ++code) {
      const auto ours = static_cast<c10::ScalarType>(code);
      if (ToDriverDtype(ours) == dtype) return ours;
    }
    TORCH_CHECK(false, Blame(), "gave the dtype ", dtype, ", which a named kernel cannot have");
  }

  void Result(int32_t index, TenonDtype dtype, int32_t rank, const TenonSize* sizes) {
    TORCH_CHECK(index >= 0 && index < std::ssize(shapes_), Blame(), "described result ", index,
                ", but the schema has ", shapes_.size());
    TORCH_CHECK(shapes_[index].empty() || KindOf(index) == c10::TypeKind::ListType, Blame(),
                "described result ", index, " twice");
    TORCH_CHECK(rank >= 0 && rank <= TENON_MAX_RANK && (rank == 0 || sizes != nullptr), Blame(),
                "gave result ", index, " no shape, or the impossible rank ", rank);
    Shape shape{FromDriverDtype(dtype), std::vector<SymInt>()};
    for (const TenonSize size : std::span(sizes, rank)) {
      if (!Read(size).has_value()) shape.sizes.reset();
      if (!shape.sizes.has_value()) continue;
      TORCH_SYM_CHECK(Known(size).sym_ge(0), Blame(), "gave result ", index, " the size ",
                      Known(size));
      shape.sizes->push_back(Known(size));
    }
    shapes_[index].push_back(std::move(shape));
  }

  const NamedKernelEntry& kernel_;
  c10::function_ref<std::optional<SymInt>()> unknown_;
  Shapes& shapes_;
  std::deque<TenonSizeValue> values_;
  std::vector<const TenonSize*> sizes_;
};

}  // namespace

const char* AskShapes(const NamedKernelEntry& kernel, Arguments arguments,
                      c10::function_ref<std::optional<SymInt>()> unknown, Shapes& shapes) {
  Question question(kernel, unknown, shapes);
  if (!question.AddAll(kernel.schema, arguments)) return kUndescribable;
  return question.Ask() ? nullptr : kDeclined;
}

Stack MakeResults(const c10::FunctionSchema& schema, const Shapes& shapes,
                  c10::function_ref<at::Tensor(const Shape&)> make) {
  Stack results;
  for (const std::vector<Shape>& tensors : shapes) {
    if (schema.returns()[results.size()].type()->kind() == c10::TypeKind::ListType) {
      c10::List<at::Tensor> list;
      for (const Shape& shape : tensors) list.push_back(make(shape));
      results.emplace_back(std::move(list));
    } else {
      results.push_back(tensors.empty() ? c10::IValue() : make(tensors[0]));
    }
  }
  return results;
}

}  // namespace tenon
