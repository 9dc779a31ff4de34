#include <cmath>

#include "portable/general/map.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void Random(Call& call, const TenonRandom& args) {
  const View out = args.out;
  Operands operands = {Ref("out", out), Position("i", out.shape), Long("seed", args.seed),
                       Long("offset", args.offset)};
  const auto draw = [&](TenonDtype compute, std::string_view formula) {
    Map(call, compute, out.shape, Formula(formula, "random.cl"), operands, 4);
  };
  if (args.distribution == TENON_BERNOULLI) {
    operands.push_back(Long("threshold", std::ceil(args.a * 0x1p32)));
    return draw(TENON_INT64, "random_word(seed, offset + i, 0) < threshold");
  }
  DeclineUnless(drivers::IsFloating(out.dtype));
  operands.insert(operands.end(), {Number("a", args.a), Number("b", args.b)});
  draw(Wide(out.dtype), args.distribution == TENON_UNIFORM
                            ? "random_uniform(seed, offset + i, a, b, out.dtype)"
                            : "random_normal(seed, offset + i, a, b)");
}

}  // namespace tenon::portable
