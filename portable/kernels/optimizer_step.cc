#include <algorithm>
#include <cmath>
#include <tuple>

#include "portable/general/lists.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

View Single(const TenonTensor* tensor) { return View(tensor).As({}, {}); }

// For each parameter, Adam's two corrections of bias.
View Corrections(Call& call, TenonDtype compute, const TenonOptimizerStep& args) {
  const View all = call.Scratch({args.count, 2}, compute);
  std::vector<Operands> rows;
  for (int32_t i = 0; i < args.count; ++i) {
    if (Wide(args.params[i]->dtype) != compute) continue;
    rows.push_back({Ref("out", all.Selected(0, i).As({}, {})), In("steps", Single(args.steps[i]))});
  }
  MapLists(call, compute, Body("optimizer_step.cl", "ADAM_CORRECTIONS"),
           {Number("log_beta1", std::log(args.beta1)), Number("log_beta2", std::log(args.beta2))},
           rows);
  return all;
}

// Steps the parameters whose arithmetic is in `compute`.
void Step(Call& call, TenonDtype compute, const TenonOptimizerStep& args) {
  const auto is_own = [&](const TenonTensor* param) { return Wide(param->dtype) == compute; };
  if (std::none_of(args.params, args.params + args.count, is_own)) return;
  const bool sgd = args.algorithm == TENON_SGD, decoupled = args.algorithm == TENON_ADAMW;
  const View corrections = sgd ? View() : Corrections(call, compute, args);
  std::vector<Operands> rows;
  for (int32_t i = 0; i < args.count; ++i) {
    if (!is_own(args.params[i])) continue;
    Operands& row = rows.emplace_back();
    for (const auto& [name, old, list] :
         {std::tuple("param", "old_param", args.params), std::tuple("grad", "old_grad", args.grads),
          std::tuple("first", "old_first", args.first),
          std::tuple("second", "old_second", args.second),
          std::tuple("max_second", "old_max_second", args.max_second)}) {
      if (list != nullptr) row.insert(row.end(), {Ref(name, list[i]), In(old, list[i])});
    }
    if (sgd) continue;
    const View own = corrections.Selected(0, i);
    row.insert(row.end(), {In("first_correction", own.Selected(0, 0)),
                           In("second_correction", own.Selected(0, 1))});
  }
  const TenonOperand& rate = *args.learning_rate;
  Operands shared = {
      rate.tensor != nullptr ? In("rate", Single(rate.tensor)) : Number("rate", *rate.constant),
      InOr("grad_scale", Single(args.grad_scale), 1),
      InOr("found_inf", Single(args.found_inf), 0),
      Define("SCALED", args.grad_scale != nullptr),
      Number("direction", args.maximize ? -1 : 1),
      Number("decay", decoupled ? 0 : args.weight_decay)};
  if (sgd) {
    shared.insert(shared.end(),
                  {Define("MOMENTUM", args.first != nullptr), Number("momentum", args.momentum),
                   Number("undamped", 1 - args.dampening), Long("nesterov", args.nesterov),
                   Long("first_step", args.first_step)});
  } else {
    shared.insert(shared.end(), {Define("AMSGRAD", args.max_second != nullptr),
                                 Number("decoupled_decay", decoupled ? args.weight_decay : 0),
                                 Number("rest1", 1 - args.beta1), Number("beta2", args.beta2),
                                 Number("rest2", 1 - args.beta2), Number("epsilon", args.epsilon)});
  }
  MapLists(call, compute, Body("optimizer_step.cl", sgd ? "SGD" : "ADAM"), shared, rows);
}

}  // namespace

void OptimizerStep(Call& call, const TenonOptimizerStep& args) {
  for (int32_t i = 0; i < args.count; ++i)
    DeclineUnless(drivers::IsFloating(args.params[i]->dtype));
  for (const TenonDtype compute : {TENON_FLOAT32, TENON_FLOAT64}) Step(call, compute, args);
}

}  // namespace tenon::portable
