#include "sdk/conformance/test_case.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "sdk/extensions.h"
#include "tenon/ext/support.h"

namespace tenon::conformance {
namespace {

constexpr char kLabel[] = "the_trial's_label";
constexpr char kJunk = -1;
constexpr int64_t kMargin = 256;

std::string Listed(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += Join(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

}  // namespace

int64_t Count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Shape Coordinates(int64_t index, const Shape& shape) {
  Shape coordinates(shape.size());
  for (size_t dim = shape.size(); dim-- > 0; index /= shape[dim]) {
    coordinates[dim] = index % shape[dim];
  }
  return coordinates;
}

int64_t IndexOf(const Shape& coordinates, const Shape& shape) {
  int64_t index = 0;
  for (size_t dim = 0; dim < shape.size(); ++dim) index = index * shape[dim] + coordinates[dim];
  return index;
}

Values From(Reals values) {
  return [values = std::move(values)](int64_t i) { return values[i]; };
}

TestCase::TestCase(Session& session, const TenonLaunch& launch, int number, const Body& body)
    : session(session),
      number(number),
      body_(body),
      launch_(launch),
      random_(number),
      before_(kMargin, kJunk) {
  launch_.label = kLabel;
  if (number % 8 == 7) launch_.flags = TENON_LAUNCH_DETERMINISTIC;
  plain = OneIn(3);
}

Shape TestCase::AnyShape(int least_rank) {
  if (OneIn(24)) return Pick<Shape>({{3, 4099}, {131, 67}, {20'011}, {2, 1025, 3}, {32, 256}});
  if (OneIn(24)) {
    Shape shape(TENON_MAX_RANK, 1);
    for (int i = 0; i < 7; ++i) shape[Between(0, TENON_MAX_RANK - 1)] = 2;
    return shape;
  }
  Shape shape(Between(least_rank, 4));
  for (int64_t& size : shape) size = Pick({1, 2, 3, 5, shape.size() < 3 ? 33 : 4});
  return shape;
}

Real TestCase::Uniform(Real low, Real high) { return low + (high - low) * (random_() * 0x1p-64L); }

Values TestCase::Uniforms(Real low, Real high) {
  return [=, this](int64_t) { return Uniform(low, high); };
}

Values TestCase::Integers(int64_t low, int64_t high) {
  return [=, this](int64_t) { return static_cast<Real>(Between(low, high)); };
}

Values TestCase::AnyValues(TenonDtype dtype) {
  return [=, this](int64_t) -> Number {
    if (dtype == TENON_BOOL) return Between(0, 1);
    if (IsWhole(dtype)) return OneIn(2) ? Between(-3, 3) : static_cast<int64_t>(random_());
    if (IsFloating(dtype)) return OneIn(4) ? Between(-3, 3) : Uniform(-3, 3);
    return OneIn(4) ? Number{1, static_cast<Real>(Between(0, 1))}
                    : Number{Uniform(-3, 3), Uniform(-3, 3)};
  };
}

Values TestCase::WithSpecials(Values values, int64_t n, Reals specials) {
  return [=, this, values = std::move(values), specials = std::move(specials)](int64_t i) {
    return OneIn(n) ? specials[random_() % specials.size()] : values(i);
  };
}

const Tensor* TestCase::In(const char* name, const Shape& shape, TenonDtype dtype,
                           const Values& values) {
  return Add(name, shape, dtype, values, true);
}

const Tensor* TestCase::Out(const char* name, const Shape& shape, TenonDtype dtype,
                            const Values& values) {
  return Add(name, shape, dtype, values, false);
}

const Tensor* TestCase::Add(const char* name, const Shape& shape, TenonDtype dtype,
                            const Values& values, bool may_share) {
  const int rank = std::ssize(shape);
  Tensor& tensor = tensors_.emplace_back();
  tensor.name = name;
  tensor.sizes = tensor.strides = shape;
  Shape order(rank);  // From the fastest dimension to the slowest.
  std::iota(order.rbegin(), order.rend(), 0);
  const bool odd = !plain && !OneIn(3);
  for (int i = 0; odd && i < rank - 1; ++i) {
    if (OneIn(2)) std::swap(order[i], order[OneIn(2) ? i + 1 : Between(i, rank - 1)]);
  }
  int64_t step = odd && OneIn(5) ? 2 : 1, last = 0;
  for (const int64_t dim : order) {
    const bool shares = odd && may_share && OneIn(6);
    tensor.strides[dim] = shares ? Pick({0, 0, 1}) : step;
    if (!shares) step = step * std::max<int64_t>(shape[dim], 1) + (odd && OneIn(4) ? 3 : 0);
    last += tensor.strides[dim] * std::max<int64_t>(shape[dim] - 1, 0);
  }
  if (fail_as_first_) {
    step = 1;
    for (int dim = rank; dim-- > 0; step *= std::max<int64_t>(shape[dim], 1))
      tensor.strides[dim] = step;
    last = step - 1;
  }
  const int64_t size = SizeOf(dtype);
  tensor.begin = before_.size() + (plain ? 0 : Between(0, 3) * size);
  before_.resize((tensor.begin + (last + 1) * size) / kMargin * kMargin + 2 * kMargin, kJunk);

  tensor.places = {tensor.begin};
  for (int dim = 0; dim < rank; ++dim) {
    std::vector<int64_t> finer;
    finer.reserve(tensor.places.size() * shape[dim]);
    for (const int64_t place : tensor.places) {
      for (int64_t i = 0; i < shape[dim]; ++i)
        finer.push_back(place + i * tensor.strides[dim] * size);
    }
    tensor.places = std::move(finer);
  }
  if (values) {
    for (int64_t i = 0; const int64_t place : tensor.places)
      Store(values(i++), dtype, &before_[place]);
    for (const int64_t place : tensor.places) tensor.values.push_back(Load(&before_[place], dtype));
  }
  tensor.abi_sizes = tensor.sizes;
  tensor.abi_strides = tensor.strides;
  static_cast<TenonTensor&>(tensor) = {
      sizeof(TenonTensor),     &tensor.abi_buffer,       dtype, rank,
      tensor.abi_sizes.data(), tensor.abi_strides.data()};
  return &tensor;
}

const TenonScalar* TestCase::Scalar(Number value, TenonDtype like) {
  const TenonDtype dtype =
      IsWhole(like) ? TENON_INT64 : (IsComplex(like) ? TENON_COMPLEX128 : TENON_FLOAT64);
  Note("scalar ", Text(value));
  return &scalars_.emplace_back(sizeof(TenonScalar), dtype,
                                IsWhole(like) ? static_cast<int64_t>(value.real()) : 0,
                                value.real(), value.imag());
}

const TenonOperand* TestCase::Operand(const Tensor* tensor, const TenonScalar* constant) {
  return &operands_.emplace_back(sizeof(TenonOperand), tensor, constant);
}

void TestCase::RandomizeBits(const Tensor* tensor) {
  for (const int64_t place : tensor->places) {
    std::generate_n(&before_[place], SizeOf(tensor->dtype), [&] { return random_(); });
  }
}

TenonKernels TestCase::PrepareQuestion() {
  answer_.reset();
  for (Tensor& tensor : tensors_) tensor.abi_buffer = {sizeof(TenonBuffer), launch_.device};
  TenonKernels takes{};
  const auto support = FindExtension<TenonSupport>(ExtensionsOf(session.tables), TENON_EXT_SUPPORT);
  if (session.has_own_kernels() && support.has_value() && support->takes != nullptr) {
    std::memcpy(&takes, support->takes, std::min(support->takes->size, sizeof(takes)));
  }
  return takes;
}

void TestCase::Upload() {
  memory_ = session.Allocate(before_.size(), launch_.device);
  for (Tensor& tensor : tensors_) tensor.abi_buffer = Offset(memory_, tensor.begin);
  session.Copy(launch_, memory_, HostBuffer(before_.data()), before_.size());
  LastError().clear();
}

bool TestCase::Download(TenonStatus status, TenonStatus expected) {
  for (Tensor& tensor : tensors_) {
    tensor.abi_buffer = {};
    std::ranges::fill(tensor.abi_sizes, 0);
    std::ranges::fill(tensor.abi_strides, 0);
  }
  std::ranges::fill(scalars_, TenonScalar{});
  std::ranges::fill(operands_, TenonOperand{});
  after_.resize(before_.size());
  declined = status == TENON_DECLINED;
  bad_index_ = expected == TENON_BAD_INDEX;
  if (answer_.has_value() && *answer_ != (declined ? TENON_DECLINED : TENON_OK)) {
    Fail(Join("`takes` gave ", Describe(*answer_), ", but the kernel gave ", Describe(status)),
         "support.answers");
  }
  if (status == TENON_OK && expected != TENON_OK) {
    status = session.Wait(launch_);
    if (status == expected && LastError().find(kLabel) == std::string::npos) {
      Fail("a late failure does not give its launch's label: " + LastError(), "late.label");
    }
  }
  if (!declined && expected != TENON_OK) ExpectFailure(status, expected, "a bad index");
  if (!declined && status != expected) Fail("the kernel gave " + Describe(status));
  const TenonBuffer host = HostBuffer(after_.data());
  status = session.runtime->copy(session.context, &launch_, &host, &memory_, after_.size());
  if (status == TENON_OK) status = session.Wait(launch_);
  if (status != TENON_OK)
    Fail("the stream gave " + Describe(status), bad_index_ ? "late.once" : nullptr);
  session.Release(memory_);
  return !declined;
}

Number TestCase::Found(const Tensor* tensor, int64_t i) const {
  return Load(&after_[tensor->places[i]], tensor->dtype);
}

void TestCase::Expect(const Tensor* tensor, const Values& exact, Tolerance tolerance) {
  if (tensor == nullptr) return;
  for (int64_t i = 0; i < std::ssize(tensor->places); ++i) {
    if (Matches(Found(tensor, i), exact(i), tensor->dtype, tolerance)) continue;
    Fail(Join(tensor->name, Listed(Coordinates(i, tensor->sizes)), " is ", Text(Found(tensor, i)),
              ", and should be ", Text(Rounded(exact(i), tensor->dtype))),
         nullptr, Suspect(tensor->dtype, Found(tensor, i), exact(i)));
  }
  Ignore(tensor);
}

void TestCase::ExpectSameBits(const Tensor* tensor, const Tensor* source) {
  for (size_t i = 0; i < tensor->places.size(); ++i) {
    if (std::memcmp(&after_[tensor->places[i]], &before_[source->places[i]],
                    SizeOf(tensor->dtype)) != 0) {
      Fail(Join(tensor->name, Listed(Coordinates(i, tensor->sizes)), " has other bits than ",
                source->name));
    }
  }
  Ignore(tensor);
}

void TestCase::Ignore(const Tensor* tensor) {
  for (const int64_t place : tensor->places) {
    std::memcpy(&after_[place], &before_[place], SizeOf(tensor->dtype));
  }
}

void TestCase::ExpectNothingElseChanged() const {
  if (after_ == before_) return;
  const int64_t at = std::ranges::mismatch(after_, before_).in1 - after_.begin();
  const Tensor* nearest = &tensors_.front();
  for (const Tensor& tensor : tensors_) nearest = tensor.begin <= at ? &tensor : nearest;
  Fail(Join(declined ? "the kernel declined, but wrote" : "the kernel wrote outside its results,",
            " at byte ", at - nearest->begin, " from the start of ", nearest->name),
       declined     ? "kernel.decline"
       : bad_index_ ? "kernel.bad_index_writes"
                    : "kernel.writes");
}

const char* TestCase::Suspect(TenonDtype dtype, Number found, Number exact) const {
  if (std::ranges::any_of(tensors_, [](const Tensor& each) { return each.places.empty(); })) {
    return "kernel.empty";
  }
  if (IsHalf(dtype) && Matches(found, exact, dtype, {dtype, 2})) return "kernel.rounding";
  if (dtype == TENON_FLOAT32 && Matches(found, exact, dtype, {TENON_FLOAT16, 2}))
    return "kernel.precision";
  return nullptr;
}

void TestCase::Fail(const std::string& complaint, const char* rule, const char* suspect) const {
  if (fail_as_first_) fail_as_first_();
  std::string text = Join(complaint, "\n        trial ", number, notes_);
  for (const Tensor& tensor : tensors_) {
    text += Join("\n        ", tensor.name, ": ", NameOf(tensor.dtype), Listed(tensor.sizes),
                 ", strides ", Listed(tensor.strides));
  }
  if (rule != nullptr || suspect != nullptr || plain) Breach(rule, text, suspect);
  TestCase dense(session, launch_, number, body_);
  dense.fail_as_first_ = [&] { Breach(nullptr, text); };
  body_(dense);
  if (dense.declined) Breach(nullptr, text);
  Breach(nullptr, text + "\n        The same call passes with dense tensors.", "kernel.strides");
}

Check KernelCheck(const std::string& name, int count, const std::function<void(TestCase&)>& body) {
  return {
      name, [=](Session& session) {
        std::atomic<int> declined = 0;
        const auto share = [&](int first) {
          const TenonLaunch launch = session.NewLaunch(first % session.device_count);
          for (int number = first; number < count; number += 2) {
            TestCase test(session, launch, number, body);
            body(test);
            test.ExpectNothingElseChanged();
            declined += test.declined ? 1 : 0;
          }
        };
        std::jthread other(share, 1);
        share(0);
        other.join();
        Need(declined < count, "declined every call");
        Remark(Join(count, " calls", declined > 0 ? Join(", ", declined.load(), " declined") : ""));
      }};
}

}  // namespace tenon::conformance
