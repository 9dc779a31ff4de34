#include "distributed/transport/machine_map.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <string_view>
#include <utility>

namespace tenon {
namespace {

// Host names will not do: containers have their own, and cloned machines share one. Processes of
// other users or network namespaces count as elsewhere, since a driver seldom can reach them.
std::string NameOfThisMachine() {
  const char* given = std::getenv("TENON_MACHINE");
  if (given != nullptr && *given != '\0') return given;
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unreadable;  // A wrong guess only has the driver decline.
  const std::string network = std::filesystem::read_symlink("/proc/thread-self/ns/net", unreadable);
  return boot + " " + network + " " + std::to_string(geteuid());
}

int CountBelow(const MachineMap::Ranks& ranks, int rank) {
  return static_cast<int>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
}

}  // namespace

// Rank 0 reads every name and numbers the machines, so that the others read one key each.
MachineMap MachineMap::Discover(GroupStore store) {
  const Membership& group = store.group();
  const auto key = [](int rank) { return "machine of rank " + std::to_string(rank); };
  store.Set(key(group.rank), NameOfThisMachine());
  if (group.rank == 0) {
    std::map<std::string, size_t> numbers;
    std::string list;
    for (int rank = 0; rank < group.world; ++rank) {
      const auto entry = numbers.emplace(store.Get(key(rank)), numbers.size()).first;
      list += std::to_string(entry->second) + " ";
    }
    store.Set("machines", list);
  }
  std::istringstream list(store.Get("machines"));
  return {{std::istream_iterator<int>(list), {}}, group.rank};
}

MachineMap::MachineMap(std::vector<int> machine_of, int rank) : machine_of_(std::move(machine_of)) {
  const int world = static_cast<int>(machine_of_.size());
  std::vector<Ranks> members(std::ranges::max(machine_of_) + 1);
  for (int each = 0; each < world; ++each) members[machine_of_[each]].push_back(each);
  rows_ = {members[machine_of_[rank]]};
  column_ = ColumnOf(rank);
  for (int each = 0; each < world; ++each) {
    if (Together(each, rank)) continue;
    if (std::ssize(rows_.back()) == columns()) rows_.emplace_back();
    rows_.back().push_back(each);
  }
  for (const Ranks& machine : members) {
    if (Together(machine[0], rank)) continue;
    const int place_among_its_others = rank - CountBelow(machine, rank);
    agents_.push_back(machine[place_among_its_others % machine.size()]);
  }
}

int MachineMap::ColumnOf(int neighbour) const { return CountBelow(neighbours(), neighbour); }

std::optional<int> MachineMap::OwnerIn(const Ranks& row) const {
  return column_ < std::ssize(row) ? std::optional(row[column_]) : std::nullopt;
}

bool MachineMap::IsBlock(const Ranks& row) const {
  return std::ssize(row) == columns() && row.back() - row.front() + 1 == columns();
}

std::string MachineMap::Renumber(const std::string& message) const {
  std::string result;
  size_t list_end = std::string::npos;  // In the result, of "ranks 0, 1" so far.
  for (const char *at = message.data(), *end = at + message.size(); at != end;) {
    result += *at++;
    const auto continues_list = [&](std::string_view joint) {
      return result.ends_with(joint) && result.size() - joint.size() == list_end;
    };
    const bool one = result.ends_with("rank ") || result.ends_with("Rank ");
    const bool listed = result.ends_with("ranks ") || result.ends_with("Ranks ") ||
                        continues_list(", ") || continues_list(" and ");
    if (!one && !listed) continue;
    size_t column = 0;
    const auto [after, error] = std::from_chars(at, end, column);
    if (error != std::errc() || column >= neighbours().size()) continue;
    result += std::to_string(neighbours()[column]);
    if (listed) list_end = result.size();
    at = after;
  }
  return result;
}

}  // namespace tenon
