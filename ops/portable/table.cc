#include "ops/portable/table.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "ops/kernels/common.h"
#include "ops/signature.h"

namespace tenon {
namespace {

struct Family {
  std::map<std::string, Adapter> overloads;
  Adapter (*make)(const c10::FunctionSchema&) = nullptr;
};

struct Tables {
  std::map<std::string, Family> families;
  std::map<std::string, std::vector<std::string>> subjects;
};

Tables& TheTables() {
  static auto& tables = *new Tables;
  return tables;
}

// Whether `schema` is `functional` with an out= argument for each result.
bool IsOutOverloadOf(const c10::FunctionSchema& schema, const c10::FunctionSchema& functional) {
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  const std::span all(schema.arguments());
  const size_t inputs = functional.arguments().size();
  // WithOut may decline after the functional overload has run, so that must write nothing.
  return all.size() == inputs + functional.returns().size() &&
         std::ranges::equal(all.first(inputs), functional.arguments(), same) &&
         std::ranges::all_of(all.subspan(inputs), &c10::Argument::is_out) &&
         std::ranges::none_of(Signature(functional).parameters, &Parameter::written);
}

// Which overlaps ATen allows differs from one operator to the next. A structured operator's
// in-place form has its first argument as `out`.
bool MayReceive(const at::Tensor& out, std::span<const c10::IValue> inputs) {
  bool apart = Writable(out);
  for (const c10::IValue& input : inputs) {
    ForEachTensor(input, [&](const at::Tensor& in) {
      apart &= Apart(out, in) || (&input == inputs.data() && SameView(out, in));
    });
  }
  return apart;
}

Adapter WithOut(Adapter functional, size_t inputs) {
  return [functional = std::move(functional), inputs](std::span<const c10::IValue> arguments,
                                                      std::vector<c10::IValue>& /*results*/) {
    const auto given = arguments.first(inputs), outs = arguments.subspan(inputs);
    const auto receives = [&](const c10::IValue& out) { return MayReceive(out.toTensor(), given); };
    std::vector<c10::IValue> made;
    if (!std::ranges::all_of(outs, receives) || !functional(given, made)) return false;
    for (size_t i = 0; i < outs.size(); ++i) {
      if (!made[i].toTensor().defined()) continue;
      const at::Tensor &out = outs[i].toTensor(), &result = made[i].toTensor();
      // The CPU's kernel knows which conversions to allow, and warns as it resizes.
      if (out.dtype() != result.dtype() || (out.numel() > 0 && out.sizes() != result.sizes())) {
        return false;
      }
    }
    for (size_t i = 0; i < outs.size(); ++i) {
      const at::Tensor &out = outs[i].toTensor(), &result = made[i].toTensor();
      if (!result.defined()) continue;
      if (out.sizes() != result.sizes())
        out.resize_(result.sizes(), result.suggest_memory_format());
      out.copy_(result);
    }
    return true;
  };
}

}  // namespace

PortableTable::PortableTable(const char* subject,
                             std::initializer_list<std::pair<const char*, Adapter>> rows) {
  for (const auto& [op, adapter] : rows) {
    const bool is_new = TheTables().families[FamilyOf(op)].overloads.emplace(op, adapter).second;
    TORCH_INTERNAL_ASSERT(is_new, "aten::", op, " has two portable adapters");
    TheTables().subjects[subject].emplace_back(op);
  }
}

PortableTable::PortableTable(const char* subject, std::vector<std::string> families,
                             Adapter (*make)(const c10::FunctionSchema&)) {
  for (const std::string& family : families) TheTables().families[family].make = make;
  std::ranges::move(families, std::back_inserter(TheTables().subjects[subject]));
}

Adapter PortableAdapterFor(const c10::FunctionSchema& schema) {
  const std::string name = c10::toString(schema.operator_name()).substr(std::size("aten::") - 1);
  const auto found = TheTables().families.find(FamilyOf(name));
  if (found == TheTables().families.end()) return nullptr;
  const Family& family = found->second;
  if (const auto own = family.overloads.find(name); own != family.overloads.end())
    return own->second;
  for (const auto& [other, adapter] : family.overloads) {
    const size_t dot = std::min(other.find('.'), other.size());
    const auto op = c10::Dispatcher::singleton().findSchema(
        {"aten::" + other.substr(0, dot), other.substr(std::min(dot + 1, other.size()))});
    if (op && IsOutOverloadOf(schema, op->schema())) {
      return WithOut(adapter, op->schema().arguments().size());
    }
  }
  return family.make != nullptr ? family.make(schema) : nullptr;
}

std::map<std::string, std::vector<std::string>> PortableOperators() { return TheTables().subjects; }

}  // namespace tenon
