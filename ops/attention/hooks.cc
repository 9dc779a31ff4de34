#include "ops/attention/hooks.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <memory>
#include <string>
#include <utility>

namespace tenon::attention {
namespace {

thread_local at::Tensor inductor_seed;

class Seeded final : public c10::OperatorKernel {
 public:
  explicit Seeded(c10::OperatorHandle original) : original_(std::move(original)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const auto seed = stack->end() - std::ssize(op.schema().arguments());
    inductor_seed = seed->toTensor();
    const auto forget = c10::make_scope_exit([] { inductor_seed.reset(); });
    stack->erase(seed);
    original_.callBoxed(stack);
  }

 private:
  c10::OperatorHandle original_;
};

c10::OperatorHandle SubclassOperator() {
  return c10::Dispatcher::singleton().findSchemaOrThrow("tenon::_attend_subclass", "");
}

TORCH_LIBRARY_FRAGMENT(tenon, m) {
  for (const std::string name :
       {"_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"}) {
    const c10::OperatorHandle original =
        c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), "");
    const std::string seeded = "_seeded" + name, schema = c10::toString(original.schema());
    m.def((seeded + "(Tensor seed, " + schema.substr(schema.find('(') + 1)).c_str());
    m.impl(seeded.c_str(), c10::DispatchKey::CompositeExplicitAutograd,
           torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Seeded>(original)));
  }
  m.def(
      "_attend_subclass(Tensor query, Tensor key, Tensor value, Tensor? bias, float dropout_p, "
      "bool is_causal, float? scale) -> Tensor");
}

}  // namespace

const at::Tensor& InductorSeed() { return inductor_seed; }

bool CanAttendSubclass() {
  return SubclassOperator().hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

at::Tensor AttendSubclass(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& bias, double dropout_p, bool causal,
                          std::optional<double> scale) {
  return SubclassOperator().typed<decltype(AttendSubclass)>().call(query, key, value, bias,
                                                                   dropout_p, causal, scale);
}

}  // namespace tenon::attention
