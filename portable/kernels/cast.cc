#include "portable/general/map.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void Cast(Call& call, const TenonCast& args) { Copy(call, args.out, args.in); }

}  // namespace tenon::portable
