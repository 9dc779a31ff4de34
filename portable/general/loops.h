// The nest of loops in which a kernel visits its operands' elements.
#ifndef TENON_PORTABLE_GENERAL_LOOPS_H_
#define TENON_PORTABLE_GENERAL_LOOPS_H_

#include <string_view>
#include <vector>

#include "portable/general/program.h"

namespace tenon::portable {

// For each operand that moves, its strides when it is broadcast to `shape`.
std::vector<Dims> BroadcastStrides(const Dims& shape, const Operands& operands);

bool SameElements(const View& a, const View& b);

// Loops over the dimensions of `shape`, from the outermost. There is always at least one. They
// follow the memory order of the first operand that moves in both of any two, and are merged where
// they can.
struct Loops {
  Loops(const Dims& shape, const std::vector<Dims>& strides);

  int64_t count() const { return drivers::CountOf(sizes); }
  // Defines NAME_RANK, NAME_WORDS and NAME_STEPS, as DECODE in dialect.cl reads them.
  void Describe(Program& program, std::string_view name, int generic_rank) const;

  Dims sizes;
  std::vector<Dims> strides;  // For each operand that moves.
};

// Passes the operands. Number k of those that move is at the offset AT(k).
void PassAll(Program& program, const Operands& operands, const std::vector<Dims>& strides);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_LOOPS_H_
