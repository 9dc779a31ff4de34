// A short cut of the borrowed route for the commonest operators, with no boxing and no mirror.
#ifndef TENON_OPS_FALLBACK_BORROWED_ARITHMETIC_H_
#define TENON_OPS_FALLBACK_BORROWED_ARITHMETIC_H_

#include <ATen/core/ivalue.h>

#include <functional>
#include <vector>

namespace tenon {

// Gives the general route of an ATen operator such as "add.Tensor", for the calls that are left.
using GeneralRoute = std::function<void(std::vector<c10::IValue>& stack)>;

// Only for host-addressable memory.
void RegisterBorrowedArithmetic(GeneralRoute (*general_route_of)(const char* op));

}  // namespace tenon

#endif  // TENON_OPS_FALLBACK_BORROWED_ARITHMETIC_H_
