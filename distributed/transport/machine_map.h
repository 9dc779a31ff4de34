// Which of a group's ranks share a machine, and which of them handles each rank's shard there.
//
// Every machine deals all the group's ranks into rows, with one column for each of its own ranks.
// Its own ranks make the first row, and the others follow in order. With ranks 0 and 1 on one
// machine, and 2, 3 and 4 on another:
//
//     column of rank  0  1            2  3  4
//                     ----            -------
//                     0  1            2  3  4
//                     2  3            0  1
//                     4
//
// A shard enters or leaves a machine only through the rank of its column, its *agent* there. A row
// is what one collective of the driver moves among the machine's ranks.
#ifndef TENON_DISTRIBUTED_TRANSPORT_MACHINE_MAP_H_
#define TENON_DISTRIBUTED_TRANSPORT_MACHINE_MAP_H_

#include <optional>
#include <string>
#include <vector>

#include "distributed/health/group_store.h"

namespace tenon {

class MachineMap {
 public:
  using Ranks = std::vector<int>;

  // Called on every rank, with a prefix of its own.
  static MachineMap Discover(GroupStore store);

  int machines() const { return static_cast<int>(agents_.size()) + 1; }
  bool Together(int rank, int other) const { return machine_of_[rank] == machine_of_[other]; }

  // The rest are about the calling rank, and its machine.
  const Ranks& neighbours() const { return rows_[0]; }  // It is among them.
  int columns() const { return static_cast<int>(neighbours().size()); }
  int column() const { return column_; }
  int ColumnOf(int neighbour) const;
  const std::vector<Ranks>& rows() const { return rows_; }
  // The rank of the row whose agent it is.
  std::optional<int> OwnerIn(const Ranks& row) const;
  // Whether the row is full, and its shards lie side by side.
  bool IsBlock(const Ranks& row) const;
  // The agents of its shard on the other machines.
  const Ranks& agents() const { return agents_; }
  // A driver knows the ranks by their columns. This gives its message with the group's numbers.
  std::string Renumber(const std::string& message) const;

 private:
  MachineMap(std::vector<int> machine_of, int rank);

  std::vector<int> machine_of_;
  std::vector<Ranks> rows_;
  Ranks agents_;
  int column_ = 0;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_MACHINE_MAP_H_
