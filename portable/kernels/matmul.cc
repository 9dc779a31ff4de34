#include "portable/general/contract.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void Matmul(Call& call, const TenonMatmul& args) {
  MatrixProduct(call, args.out, args.a, args.b, args.alpha, args.bias, args.beta);
}

}  // namespace tenon::portable
