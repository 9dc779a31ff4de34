#include <map>

#include "portable/general/lists.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void Unscale(Call& call, const TenonUnscale& args) {
  std::map<TenonDtype, std::vector<Operands>> rows;
  for (int32_t i = 0; i < args.count; ++i) {
    DeclineUnless(drivers::IsFloating(args.grads[i]->dtype));
    rows[Wide(args.grads[i]->dtype)].push_back({Ref("grad", args.grads[i])});
  }
  for (const auto& [compute, alike] : rows) {
    // Items that race to the flag all write the same.
    MapLists(call, compute,
             {"const T x = get(grad, 0); if (!(fabs(x) < INF)) put(found_inf, 0, 1); "
              "put(grad, 0, x * inverse_scale);"},
             {In("inverse_scale", View(args.inverse_scale).As({}, {})),
              Ref("found_inf", View(args.found_inf).As({}, {}))},
             alike);
  }
}

}  // namespace tenon::portable
