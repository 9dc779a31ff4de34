// The operators that the ABI's table of kernels does not reach, but the portable kernels do.
#ifndef TENON_OPS_PORTABLE_TABLE_H_
#define TENON_OPS_PORTABLE_TABLE_H_

#include <ATen/core/function_schema.h>

#include <initializer_list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ops/adapter.h"

namespace tenon {

// Null if there is none. The adapter of a functional overload serves its out= overload too.
Adapter PortableAdapterFor(const c10::FunctionSchema& schema);

// What the tables list, by their subject. A name with no overload may stand for a whole family.
std::map<std::string, std::vector<std::string>> PortableOperators();

// For static initialisers. An operator is named as for AddAdapter.
struct PortableTable {
  PortableTable(const char* subject, std::initializer_list<std::pair<const char*, Adapter>> rows);
  // For operators whose adapters are made from their schemas. `make` may give null.
  PortableTable(const char* subject, std::vector<std::string> families,
                Adapter (*make)(const c10::FunctionSchema& schema));
};

}  // namespace tenon

#endif  // TENON_OPS_PORTABLE_TABLE_H_
