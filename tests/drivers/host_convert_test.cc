#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "drivers/host/kernels/support/convert.h"
#include "hwy/targets.h"
#include "tests/drivers/helpers.h"

namespace tenon::testing {
namespace {

void ExpectConverted(const std::vector<double>& values, TenonDtype from, TenonDtype to) {
  const std::vector<char> given = Encode(values, from);
  std::vector<char> bytes = Encode(values, to);
  const std::vector<double> expected = Decode(bytes, to);
  bytes.assign(bytes.size(), 1);
  host::Convert(bytes.data(), to, given.data(), from, values.size());
  const std::vector<double> found = Decode(bytes, to);
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_TRUE(std::isnan(values[i])
                    ? std::isnan(found[i])
                    : std::bit_cast<uint64_t>(found[i]) == std::bit_cast<uint64_t>(expected[i]))
        << std::hexfloat << values[i] << " became " << found[i] << " in dtype " << to;
  }
}

TEST(HostConvert, IsExactForEveryValueAndTieWithAndWithoutWideVectors) {
  std::vector<uint16_t> codes(1 << 16);
  std::iota(codes.begin(), codes.end(), 0);
  const auto* first = reinterpret_cast<const char*>(codes.data());
  for (const TenonDtype dtype : {TENON_FLOAT16, TENON_BFLOAT16}) {
    const std::vector<double> values = Decode({first, first + 2 * codes.size()}, dtype);
    std::vector<double> between = {65519, 65520, 1e30F, -0x1.fffffep127, 0x1p-149};
    for (size_t i = 1; i < values.size(); ++i) {
      const float tie = (values[i - 1] + values[i]) / 2;
      between.insert(between.end(), {std::nextafter(tie, 0.F), tie, std::nextafter(tie, 2 * tie)});
    }
    // 0 restores the best that this CPU has.
    for (const int64_t target : {HWY_STATIC_TARGET, 0LL}) {
      hwy::SetSupportedTargetsForTest(target);
      ExpectConverted(values, dtype, TENON_FLOAT32);
      ExpectConverted(between, TENON_FLOAT32, dtype);
    }
  }
}

}  // namespace
}  // namespace tenon::testing
