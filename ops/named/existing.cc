#include "ops/named/existing.h"

#include <torch/library.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>

#include "device/driver/errors.h"
#include "ops/ignore_warnings.h"
#include "ops/named/served.h"

namespace tenon {
namespace {

using c10::DispatchKey;
using Parameters = std::span<const c10::Argument>;

Form FormOf(const c10::OperatorHandle& op) {
  return ReturnsNew(op.schema()) ? Form::kFunctional : Form::kItself;
}

// Registrations last as long as their library, so that is never destroyed.
template <typename Kernel>
void Implement(const c10::OperatorName& name, DispatchKey key, std::unique_ptr<Kernel> kernel) {
  // torch warns of a second kernel, and only once: keep that one warning for the user's own.
  const IgnoreWarnings quiet;
  const c10::WarningUtils::WarnAlways always;
  static auto& libraries = *new std::deque<torch::Library>;
  libraries
      .emplace_back(torch::Library::IMPL, std::string(*name.getNamespace()), key, __FILE__,
                    __LINE__)
      .impl(c10::toString(name).c_str(),
            torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

// Whether autograd follows the parts of the operator's composite kernel. It stops doing so once the
// device has a kernel, even for `linear` and `matmul`, whose own derivatives no route can run.
bool DecomposesForAutograd(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         (!op.hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
          op.hasKernelForDispatchKey(DispatchKey::AutogradPrivateUse1));
}

class InFront final : public c10::OperatorKernel {
 public:
  InFront(const c10::OperatorHandle& op, Form form, Match match, const c10::OperatorHandle& model,
          DispatchKey key)
      : served_(op, form, std::move(match), model, DecomposesForAutograd(op)),
        next_(op.getComputedKernelForDispatchKey(key)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    served_.Run(op, *stack, [&] { next_.callBoxed(op, keys, stack); });
  }

 private:
  ServedOperator served_;
  c10::SafeKernelFunction next_;
};

void PutInFront(const c10::OperatorHandle& op, Form form, const Match& match,
                const c10::OperatorHandle& model) {
  // Autograd's first: its kernel stops being the composite one once the device has its own.
  for (const DispatchKey key : {DispatchKey::AutogradPrivateUse1, DispatchKey::PrivateUse1}) {
    if (key != DispatchKey::PrivateUse1 && !DecomposesForAutograd(op)) continue;
    Implement(op.operator_name(), key, std::make_unique<InFront>(op, form, match, model, key));
  }
}

// A library may define its operator and its kernels at any time, and again, so each call looks at
// what there is now.
class LibraryKernel {
 public:
  explicit LibraryKernel(NamedKernelEntry kernel) : kernel_(std::move(kernel)) {}

  static bool Decomposes(const c10::OperatorHandle& op) {
    return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
           !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
  }

  // Null if the kernel does not fit, with one warning.
  std::shared_ptr<ServedOperator> For(const c10::OperatorHandle& op) {
    std::shared_ptr<ServedOperator> former;  // Freeing it may take the GIL.
    std::unique_lock lock(mutex_);
    if (schema_ == op.schema() && decomposes_ == Decomposes(op)) return served_;
    schema_ = op.schema();
    decomposes_ = Decomposes(op);
    former.swap(served_);
    try {
      served_ = std::make_shared<ServedOperator>(op, FormOf(op), Match(kernel_, op.schema()), op,
                                                 decomposes_);
      return served_;
    } catch (const c10::Error& error) {
      lock.unlock();
      WarnUnused(c10::toString(kernel_.schema), MessageOf(error));
      return nullptr;
    }
  }

 private:
  const NamedKernelEntry kernel_;
  std::mutex mutex_;
  std::optional<c10::FunctionSchema> schema_;
  bool decomposes_ = false;
  std::shared_ptr<ServedOperator> served_;
};

class LibraryOperator final : public c10::OperatorKernel {
 public:
  LibraryOperator(std::shared_ptr<LibraryKernel> kernel, DispatchKey key, UsualRoute usual)
      : kernel_(std::move(kernel)), key_(key), usual_(usual) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (key_ != DispatchKey::PrivateUse1 && !LibraryKernel::Decomposes(op)) {
      return PassToAutograd(op, keys, stack);
    }
    const std::shared_ptr<ServedOperator> served = kernel_->For(op);
    if (served == nullptr) return usual_(op, stack);
    served->Run(op, *stack, [&] { usual_(op, stack); });
  }

 private:
  std::shared_ptr<LibraryKernel> kernel_;
  DispatchKey key_;
  UsualRoute usual_;
};

void ServeLibrary(NamedKernelEntry kernel, UsualRoute usual) {
  const c10::OperatorName name = kernel.schema.operator_name();
  const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findOp(name);
  if (op.has_value() && op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
    TORCH_CHECK(op->hasSchema(), name, " has a kernel for the device already");
    return PutInFront(*op, FormOf(*op), Match(std::move(kernel), op->schema()), *op);
  }
  const auto shared = std::make_shared<LibraryKernel>(std::move(kernel));
  if (op.has_value() && op->hasSchema()) shared->For(*op);  // For its warning.
  for (const DispatchKey key : {DispatchKey::AutogradPrivateUse1, DispatchKey::PrivateUse1}) {
    if (op.has_value() && op->hasKernelForDispatchKey(key)) continue;
    Implement(name, key, std::make_unique<LibraryOperator>(shared, key, usual));
  }
}

// The overload of `name` that takes `inputs`, and writes the first `written` of them.
std::optional<c10::OperatorHandle> FindSibling(const std::string& name, Parameters inputs,
                                               int64_t written) {
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static const std::vector<c10::OperatorName> all = dispatcher.getAllOpNames();
  for (const c10::OperatorName& candidate : all) {
    if (candidate.name != name) continue;
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(candidate);
    if (!op.has_value()) continue;
    const Parameters arguments = op->schema().arguments();
    // A view has no results of its own to write.
    const auto aliased = std::ranges::count_if(arguments, &c10::Argument::alias_info);
    if (std::ranges::equal(arguments, inputs, same) && aliased == written &&
        std::ranges::all_of(arguments.first(written), Writes)) {
      return op;
    }
  }
  return std::nullopt;
}

// These allocate, change a tensor's layout or move it between devices, which is level 1's work.
bool IsTheCoresOwn(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return op.hasTag(at::Tag::inplace_view) || name.starts_with("aten::empty") ||
         name.starts_with("aten::_copy_from") || name == "aten::copy_" || name == "aten::_to_copy";
}

void ServeAten(NamedKernelEntry kernel) {
  const c10::OperatorName name = kernel.schema.operator_name();
  const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
  TORCH_CHECK(op.has_value(), "this torch has no operator ", name);
  TORCH_CHECK(!IsTheCoresOwn(*op), "only Tenon can serve ", name);
  const Match match(std::move(kernel), op->schema());

  const Parameters all = op->schema().arguments();
  const Parameters inputs(all.begin(), std::ranges::find_if(all, &c10::Argument::is_out));
  const size_t outs = all.size() - inputs.size();
  std::optional<c10::OperatorHandle> functional;
  if (outs > 0 && std::ranges::none_of(inputs, Writes)) {
    functional = FindSibling(name.name, inputs, 0);
  }
  if (functional.has_value() && functional->schema().returns().size() != outs) functional.reset();
  const c10::OperatorHandle model = functional.value_or(*op);
  PutInFront(*op, FormOf(*op), match, model);
  if (functional.has_value()) PutInFront(model, Form::kFunctional, match, model);
  if (functional.has_value() && outs == 1 && !inputs.empty()) {
    const std::optional<c10::OperatorHandle> in_place = FindSibling(name.name + "_", inputs, 1);
    if (in_place.has_value() && !IsTheCoresOwn(*in_place)) {
      PutInFront(*in_place, Form::kInPlace, match, model);
    }
  }
  // It stays in front, since a program may yet give the operator a meta kernel.
  const bool in_place = outs == 0 && FormOf(*op) == Form::kItself;
  TORCH_CHECK(in_place || match.kernel().gives_shapes() || CanFindResults(model), kResultsUnknown);
}

}  // namespace

void ServeExisting(NamedKernelEntry kernel, UsualRoute usual) {
  if (kernel.schema.name().starts_with("aten::")) return ServeAten(std::move(kernel));
  ServeLibrary(std::move(kernel), usual);
}

void PassToAutograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  keys = keys & c10::after_autograd_keyset;
  // A kernel for the alias `Autograd` fills this key too, and so does torch's fallback.
  const bool skipped = op.hasKernelForDispatchKey(DispatchKey::Autograd) &&
                       op.isKernelFallthroughKernel(DispatchKey::Autograd);
  op.redispatchBoxed(skipped ? keys : keys.add(DispatchKey::AutogradOther), stack);
}

}  // namespace tenon
