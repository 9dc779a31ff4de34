// The operators extension. The checks know nothing of what an operator computes. They make up
// arguments that a user might pass, and watch how it uses what it is lent. It may refuse them.
#include "tenon/ext/operators.h"

#include <deque>
#include <set>

#include "sdk/conformance/numbers.h"
#include "sdk/conformance/operators/schema.h"
#include "sdk/conformance/suites.h"
#include "sdk/extensions.h"

struct TenonSizeValue {
  bool operator==(const TenonSizeValue&) const = default;
  int64_t value;
  int unknown = -1;  // Its number, or kDerived for one that is made from an unknown one.
};

namespace tenon::conformance {
namespace {

constexpr int kDerived = 1 << 30;

std::vector<const TenonOperator*> OperatorsOf(const TenonDriver& tables) {
  const auto table = FindExtension<TenonOperators>(ExtensionsOf(tables), TENON_EXT_OPERATORS);
  Need(table.has_value());
  ExpectRule("driver.required", table->operators != nullptr,
             TENON_EXT_OPERATORS " needs its list within its size");
  std::vector<const TenonOperator*> all;
  for (const auto* each = table->operators; *each != nullptr; ++each) {
    ExpectRule(
        "operators.table",
        (*each)->size >= offsetof(TenonOperator, run) + sizeof(void*) && (*each)->schema != nullptr,
        "operator ", all.size(), " lacks its size or its schema");
    all.push_back(*each);
  }
  return all;
}

void ListIsWellFormed(Session& session) {
  std::set<std::string> names;
  for (const TenonOperator* op : OperatorsOf(session.tables)) {
    const Schema schema(op->schema);
    Expect(!schema.name.empty() && (schema.ReturnsNew() || schema.ReturnsWritten()),
           "this returns neither new tensors nor only arguments that it writes: ", op->schema);
    Expect(op->run != nullptr, schema.name, " has no `run`");
    const bool own = schema.name.find("::") == std::string::npos;
    Expect(names.insert(own ? Join(session.tables.name, "::", schema.name) : schema.name).second,
           "named twice: ", schema.name);
  }
  Remark(Join(names.size(), " schemas; their results are not checked"));
}

// A call in which each size is 4, each number is 1, and what is optional is None.
class Invented : TenonShapes {
 public:
  struct Result {
    bool operator==(const Result&) const = default;
    int32_t index;
    TenonDtype dtype;
    std::vector<TenonSizeValue> shape;
  };

  Invented(const TenonOperator& op, int32_t rank, TenonDtype dtype)
      : TenonShapes(),
        schema(op.schema),
        op_(op),
        tensor_{sizeof(TenonTensor), nullptr, dtype, rank} {
    possible = op.shapes != nullptr && schema.ReturnsNew();
    for (const Schema::Type& type : schema.arguments) Add(type.name);
  }
  Invented(const Invented&) = delete;

  // Calls the function of shapes.
  TenonStatus Ask() {
    static_cast<TenonShapes&>(*this) = {
        sizeof(TenonShapes),
        op_.user_data,
        pointers_.data(),
        sizes_.data(),
        static_cast<int32_t>(pointers_.size()),
        Describe,
        [](const TenonShapes* self, int64_t value) { return Of(self).New({value}); },
        Compute,
        [](const TenonShapes* self) { return Of(self).New({0, Of(self).unknowns++}); },
        [](const TenonShapes* self, TenonSize a, TenonSize b) -> int32_t {
          return (Of(self).Known(a) > Of(self).Known(b)) - (Of(self).Known(a) < Of(self).Known(b));
        },
        [](const TenonShapes* self, TenonSize size) { return Of(self).Known(size); },
        FakeCore()->fail};
    results.clear();
    unknowns = 0;
    const TenonStatus status = op_.shapes(this);
    for (int32_t i = 0; status == TENON_OK && i < std::ssize(schema.results); ++i) {
      const auto times = std::ranges::count(results, i, &Result::index);
      const std::string& type = schema.results[i].name;
      Rule(times == 1 || type == "Tensor[]" || (times == 0 && type == "Tensor?"),
           Join("described result ", i, " ", times, " times"));
    }
    return status;
  }

  // What `run` gets in their place, with every tensor dense and at `data`.
  const TenonArgument* const* ForRun(const TenonBuffer* data) {
    static constexpr int64_t kShape[] = {4, 4}, kStrides[] = {4, 1};
    tensor_.data = data, tensor_.shape = kShape, tensor_.strides = kStrides + 2 - tensor_.rank;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (schema.arguments[i].name == "SymInt")
        arguments_[i] = {.size = sizeof(TenonArgument), .scalar = &kWhole};
      if (arguments_[i].integer_count > 0) arguments_[i].integers = kOnes;
    }
    return pointers_.data();
  }

  const Schema schema;
  bool possible;  // False if it takes what cannot be made up, such as a string.
  std::vector<Result> results;
  int unknowns = 0;

 private:
  static constexpr TenonScalar kWhole = {sizeof(TenonScalar), TENON_INT64, 1, 1},
                               kReal = {sizeof(TenonScalar), TENON_FLOAT64, 0, 1};
  static constexpr int64_t kOnes[] = {1, 1, 1};
  static constexpr TenonSizeValue kOne = {1}, kFour = {4};
  static constexpr TenonSize kSymbols[] = {&kOne, &kOne, &kOne}, kExtents[] = {&kFour, &kFour};

  static Invented& Of(const TenonShapes* self) {
    return *const_cast<Invented*>(static_cast<const Invented*>(self));
  }

  void Add(const std::string& type) {
    TenonArgument& argument = arguments_.emplace_back(sizeof(TenonArgument));
    const TenonSize*& sizes = sizes_.emplace_back();
    pointers_.push_back(&argument);
    const std::string element = type.substr(0, type.find('['));
    const int64_t length =
        type == element ? 1 : std::max(std::atoi(&type[element.size() + 1]), 1);  // NOLINT
    if (type.ends_with('?') && type != "Generator?") return;
    if (type == "Tensor") {
      argument.tensor = &tensor_, sizes = kExtents;
    } else if (type == "int" || type == "bool" || type == "float" || type == "Scalar") {
      argument.scalar = type == "int" || type == "bool" ? &kWhole : &kReal;
    } else if (element == "SymInt" && length <= std::ssize(kOnes)) {
      argument.integer_count = length, sizes = kSymbols;
    } else if (element == "int" && length <= std::ssize(kOnes)) {
      argument.integer_count = length, argument.integers = kOnes;
    } else {
      possible = false;
    }
  }

  void Rule(bool holds, const std::string& complaint) const {
    ExpectRule("operators.results", holds, "the function of shapes of ", schema.name, " ",
               complaint);
  }

  TenonSize New(TenonSizeValue value) { return &values_.emplace_back(value); }

  int64_t Known(TenonSize size) const {
    Rule(size != nullptr && size->unknown < 0, "asked about a size that is NULL or unknown");
    return size->value;
  }

  static TenonSize Compute(const TenonShapes* self, int32_t operation, TenonSize a, TenonSize b) {
    Invented& call = Of(self);
    call.Rule(
        a != nullptr && b != nullptr && operation >= TENON_SIZE_ADD && operation <= TENON_SIZE_MAX,
        "computed with a size that is NULL, or with no known operation");
    if (a->unknown >= 0 || b->unknown >= 0) return call.New({0, kDerived});
    const int64_t x = a->value, y = b->value;
    const uint64_t wrapping = x;
    const int64_t quotient =
        y == 0 || y == -1 ? -wrapping : x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
    const uint64_t values[] = {wrapping + y,
                               wrapping - y,
                               wrapping * y,
                               uint64_t(quotient),
                               uint64_t(std::min(x, y)),
                               uint64_t(std::max(x, y))};
    return call.New({static_cast<int64_t>(values[operation - TENON_SIZE_ADD])});
  }

  static TenonStatus Describe(const TenonShapes* self, int32_t index, TenonDtype dtype,
                              int32_t rank, const TenonSize* shape) {
    Invented& call = Of(self);
    call.Rule(index >= 0 && index < std::ssize(call.schema.results) && dtype >= TENON_BOOL &&
                  dtype <= TENON_FLOAT8_E5M2 && rank >= 0 && rank <= TENON_MAX_RANK,
              Join("described result ", index, " with dtype ", dtype, " and rank ", rank));
    Result& result = call.results.emplace_back(index, dtype);
    for (int32_t dim = 0; dim < rank; ++dim) {
      call.Rule(shape[dim] != nullptr, "gave a size that is NULL");
      result.shape.push_back(*shape[dim]);
    }
    return TENON_OK;
  }

  const TenonOperator& op_;
  TenonTensor tensor_;
  std::deque<TenonArgument> arguments_;
  std::vector<const TenonArgument*> pointers_;
  std::vector<const TenonSize*> sizes_;
  std::deque<TenonSizeValue> values_;
};

// An odd dtype leads it to the code that refuses a call.
void AskBeforeStart(const TenonDriver& tables, TenonCore&) {
  int asked = 0;
  for (const TenonOperator* op : OperatorsOf(tables)) {
    for (const auto& [rank, dtype] :
         {std::pair(2, TENON_FLOAT32), {1, TENON_FLOAT32}, {2, TENON_BOOL}}) {
      Invented call(*op, rank, dtype);
      if (!call.possible) continue;
      LastError().clear();
      const TenonStatus status = call.Ask();
      if (status > TENON_DECLINED)
        ExpectFailure(status, status, "the function of shapes of " + call.schema.name);
      const auto first = call.results;
      Expect(call.Ask() == status && call.results == first, "the function of shapes of ",
             call.schema.name, " gave another answer the second time");
      ++asked;
    }
  }
  Need(asked > 0, "no function of shapes takes arguments that can be made up");
  Conclude(Verdict::kPassed, Join(asked, " questions"));
}

// A run of an operator that has unknown sizes.
class Sizing : TenonOperatorCall {
 public:
  enum class Failing { kNothing, kAllocate, kRead };

  Sizing(Session& session, const TenonLaunch& launch, const TenonOperator& op, Invented& call,
         Failing failing)
      : TenonOperatorCall(), session_(session), launch_(launch), call_(call), failing_(failing) {
    for (int32_t i = 0; i < std::ssize(call.schema.results); ++i) {
      for (const Invented::Result& result : call.results) {
        if (result.index == i) described_.push_back(&result);
      }
      if (call.schema.results[i].name == "Tensor?" &&
          std::ranges::count(call.results, i, &Invented::Result::index) == 0) {
        described_.push_back(nullptr);
      }
    }
    pointers_.resize(described_.size());
    Make(nullptr);
    const TenonBuffer zeros = session.Upload(launch, Bytes(64));
    static_cast<TenonOperatorCall&>(*this) = {sizeof(TenonOperatorCall),
                                              op.user_data,
                                              call.ForRun(&zeros),
                                              pointers_.data(),
                                              static_cast<int32_t>(call.schema.arguments.size()),
                                              static_cast<int32_t>(pointers_.size()),
                                              Allocate,
                                              Read};
    status = op.run(session.context, &launch, this);
    session.Wait(launch);
  }

  TenonStatus status;
  TenonStatus failure = TENON_OK;  // What a function that it was lent gave.
  int allocations = 0;

 private:
  struct Made {
    TenonBuffer data;
    int64_t shape[TENON_MAX_RANK], strides[TENON_MAX_RANK];
    TenonTensor tensor;
  };

  static Sizing& Of(const TenonOperatorCall* self) {
    return *const_cast<Sizing*>(static_cast<const Sizing*>(self));
  }

  // Without `sizes`, only the results whose sizes are all known.
  void Make(const int64_t* sizes) {
    for (size_t i = 0; i < described_.size(); ++i) {
      if (described_[i] == nullptr || pointers_[i] != nullptr) continue;
      const auto& [index, dtype, shape] = *described_[i];
      if (sizes == nullptr &&
          std::ranges::any_of(shape, [](const auto& size) { return size.unknown >= 0; }))
        continue;
      Made& made = made_.emplace_back();
      int64_t count = 1;
      for (size_t dim = shape.size(); dim-- > 0; count *= made.shape[dim]) {
        made.shape[dim] = shape[dim].unknown >= 0 ? sizes[shape[dim].unknown] : shape[dim].value;
        made.strides[dim] = count;
      }
      made.data = session_.Allocate(count * SizeOf(dtype));
      made.tensor = {sizeof(TenonTensor), &made.data,  dtype, static_cast<int32_t>(shape.size()),
                     made.shape,          made.strides};
      pointers_[i] = &made.tensor;
    }
  }

  static TenonStatus Allocate(const TenonOperatorCall* self, const int64_t* sizes, int32_t count) {
    Sizing& run = Of(self);
    Expect(++run.allocations == 1, run.call_.schema.name, " called allocate twice");
    Expect(count == run.call_.unknowns &&
               std::all_of(sizes, sizes + count, [](int64_t size) { return size >= 0; }),
           run.call_.schema.name, " gave allocate ", count, " sizes for ", run.call_.unknowns,
           " unknown ones, or a negative one");
    if (run.failing_ == Failing::kAllocate)
      return run.failure =
                 FakeCore()->fail(TENON_OUT_OF_MEMORY, "no memory is left for the results");
    run.Make(sizes);
    return TENON_OK;
  }

  static TenonStatus Read(const TenonOperatorCall* self, void* to, const TenonBuffer* from,
                          uint64_t bytes) {
    Sizing& run = Of(self);
    if (run.failing_ == Failing::kRead)
      return run.failure = FakeCore()->fail(TENON_INTERRUPTED, "interrupted");
    run.session_.Copy(run.launch_, HostBuffer(to), *from, bytes);
    // Wait would release the call's scratch memory.
    return run.session_.runtime->stream_wait(run.session_.context, run.launch_.stream,
                                             TENON_FOREVER);
  }

  Session& session_;
  const TenonLaunch launch_;
  const Invented& call_;
  const Failing failing_;
  std::vector<const Invented::Result*> described_;
  std::vector<const TenonTensor*> pointers_;
  std::deque<Made> made_;
};

void AllocatesUnknownSizes(Session& session) {
  const TenonLaunch launch = session.NewLaunch();
  int runs = 0;
  for (const TenonOperator* op : OperatorsOf(session.tables)) {
    for (const int32_t rank : {2, 1}) {
      Invented call(*op, rank, TENON_FLOAT32);
      if (!call.possible || op->run == nullptr || call.Ask() != TENON_OK || call.unknowns == 0)
        continue;
      const auto odd = [](const TenonSizeValue& size) {
        return size.unknown == kDerived || size.value < 0;
      };
      if (std::ranges::any_of(call.results, [&](const auto& result) {
            return std::ranges::any_of(result.shape, odd);
          }))
        continue;
      const Sizing run(session, launch, *op, call, Sizing::Failing::kNothing);
      if (run.status != TENON_OK) continue;
      ++runs;
      Expect(run.allocations == 1, call.schema.name, " gave TENON_OK without calling allocate");
      const Under failing("operators.failure");
      for (const auto& [function, cause] :
           {std::pair(Sizing::Failing::kAllocate, "allocate gave TENON_OUT_OF_MEMORY"),
            {Sizing::Failing::kRead, "read gave TENON_INTERRUPTED"}}) {
        const Sizing refused(session, launch, *op, call, function);
        Expect(refused.failure == TENON_OK || refused.status == refused.failure, call.schema.name,
               " gave ", Describe(refused.status), " when ", cause);
      }
    }
  }
  Need(runs > 0, "no operator with unknown sizes took the arguments that were made up");
  Remark(Join(runs, " runs"));
}

}  // namespace

Checks OperatorChecks() {
  return {{"operators.table", ListIsWellFormed},
          {.name = "operators.shapes", .before_start = AskBeforeStart},
          {"operators.unknown_sizes", AllocatesUnknownSizes}};
}

}  // namespace tenon::conformance
