#include <algorithm>

#include "portable/general/lines.h"
#include "portable/general/views.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void ScanKernel(Call& call, const TenonScan& args) {
  const View in = args.in, out = args.out;
  DeclineUnless(drivers::IsComplex(in.dtype) == drivers::IsComplex(out.dtype));
  Scan(call, std::max(Wide(in.dtype), Wide(out.dtype)), Reducer::kSum, Parts(out), Parts(in),
       args.dim);
}

}  // namespace tenon::portable
