#include "distributed/health/tidy_store.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>

#include "distributed/health/group_store.h"
#include "distributed/health/threads.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;
using c10d::Store;

// How long rank 0 keeps a TCPStore alive for the ranks that are still connecting.
constexpr Milliseconds kLinger = 2s;

// One rank's keys of one stage. It has their whole names, and so needs no PrefixStore kept alive.
struct KeyList {
  std::string Counter() const { return prefix + stage; }
  std::string NameOf(int of) const { return c10::str(Counter(), "/", of); }

  std::string prefix, stage;
  int rank, world;
  std::set<std::string> keys;
};

// Calls `progress` between the store's answers.
void DeleteAll(Store& root, const KeyList& stage, const std::function<void()>& progress) {
  std::set<std::string> keys;
  for (int rank = 0; rank < stage.world; ++rank) {
    progress();
    if (!root.check({stage.NameOf(rank)})) continue;
    std::istringstream list(root.get_to_str(stage.NameOf(rank)));
    for (std::string key; std::getline(list, key, '\0');) keys.insert(stage.prefix + key);
    root.deleteKey(stage.NameOf(rank));
  }
  for (const std::string& key : keys) {
    progress();
    root.deleteKey(key);
  }
  root.deleteKey(stage.Counter());
}

void HandIn(Store& root, const KeyList& list, const std::function<void()>& progress = [] {}) {
  try {
    std::string joined;
    for (const std::string& key : list.keys) joined += key + '\0';
    if (!joined.empty()) root.set(list.NameOf(list.rank), joined);
    if (root.add(list.Counter(), 1) != list.world) return;
    // The first stage is still open if some rank failed to connect.
    const KeyList first{list.prefix, "connected", list.rank, list.world};
    if (list.stage != first.stage && root.check({first.Counter()}))
      DeleteAll(root, first, progress);
    DeleteAll(root, list, progress);
  } catch (const std::exception&) {
    return;  // The store is gone, or cannot delete.
  }
}

// Waits for as long as the store keeps answering.
void HandInUnlessStalled(TidyStore::StorePtr root, KeyList list) {
  const auto answers = std::make_shared<std::atomic<uint64_t>>(0);
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> finished = done->get_future();
  try {
    Spawn([=, root = std::move(root), list = std::move(list)]() mutable {
      HandIn(*root, list, [&] { ++*answers; });
      // The caller's reference must be the last, since the process may exit as soon as it returns.
      root.reset();
      done->set_value();
    });
  } catch (const std::exception&) {
    return;  // No thread can be started.
  }
  uint64_t seen = 0;
  while (finished.wait_for(kStoreTimeout) != std::future_status::ready) {
    if (const uint64_t now = *answers; std::exchange(seen, now) == now) return;
  }
}

std::optional<std::string> ServerOf(const Store& root) {
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(&root);
  if (tcp == nullptr) return std::nullopt;
  return c10::str(tcp->getHost(), ":", tcp->getPort());
}

struct Postponed {
  std::mutex mutex;
  std::map<std::string, std::vector<KeyList>> by_server;
};

// A forked child must not hand in its parent's lists.
Postponed* postponed = [] {
  pthread_atfork(nullptr, nullptr, [] { postponed = new Postponed; });
  return new Postponed;
}();

// A PrefixStore tells its prefix only to its subclasses.
struct Prefixes : c10d::PrefixStore {
  static std::string Of(Store& store) {
    auto* outer = dynamic_cast<PrefixStore*>(&store);
    if (outer == nullptr) return "";
    return Of(*outer->getUnderlyingStore()) + outer->*&Prefixes::prefix_ + "/";
  }
};

}  // namespace

c10::intrusive_ptr<TidyStore> TidyStore::Open(const StorePtr& store, const Membership& group) {
  auto tidy = c10::make_intrusive<TidyStore>(store, group);
  const StorePtr root = tidy->getUnderlyingNonPrefixStore();
  if (const auto server = ServerOf(*root)) {
    std::unique_lock lock(postponed->mutex);
    const std::vector<KeyList> lists = std::exchange(postponed->by_server[*server], {});
    lock.unlock();
    for (const KeyList& list : lists) HandIn(*root, list);
  }
  return tidy;
}

TidyStore::TidyStore(const StorePtr& store, Membership group)
    : PrefixStore("keys", store), group_(std::move(group)) {}

void TidyStore::Connected() {
  KeyList list{Prefixes::Of(*this), "connected", group_.rank, group_.world};
  // With this setting, Gloo reads a peer's address only when it first needs it.
  if (std::getenv("TORCH_GLOO_LAZY_INIT") == nullptr) {
    const std::scoped_lock lock(mutex_);
    list.keys.swap(written_);
  }
  const StorePtr root = getUnderlyingNonPrefixStore();
  HandIn(*root, list);
  if (group_.rank != 0 || !ServerOf(*root)) return;
  const auto deadline = std::chrono::steady_clock::now() + kLinger;
  try {
    PollUntil([&] {
      return !root->check({list.Counter()}) || std::chrono::steady_clock::now() > deadline;
    });
  } catch (const c10::DistError&) {
    return;
  }
}

void TidyStore::Close() {
  KeyList list{Prefixes::Of(*this), "closed", group_.rank, group_.world};
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    list.keys.swap(written_);
  }
  const StorePtr root = getUnderlyingNonPrefixStore();
  if (const auto server = ServerOf(*root)) {
    const std::scoped_lock lock(postponed->mutex);
    postponed->by_server[*server].push_back(std::move(list));
    return;
  }
  // A write would bring back a file that the user has removed.
  const auto* file = dynamic_cast<const c10d::FileStore*>(root.get());
  if (file != nullptr && access(file->getPath().c_str(), F_OK) != 0) return;
  HandInUnlessStalled(root, std::move(list));
}

void TidyStore::CheckOpen() const {
  TORCH_CHECK_WITH(DistBackendError, !closed_, "Group ", group_.name, " has been closed.");
}

void TidyStore::Note(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  CheckOpen();
  written_.insert(key);
}

void TidyStore::set(const std::string& key, const Bytes& value) {
  Note(key);
  PrefixStore::set(key, value);
}

TidyStore::Bytes TidyStore::compareSet(const std::string& key, const Bytes& expected,
                                       const Bytes& desired) {
  Note(key);
  return PrefixStore::compareSet(key, expected, desired);
}

int64_t TidyStore::add(const std::string& key, int64_t value) {
  Note(key);
  return PrefixStore::add(key, value);
}

void TidyStore::append(const std::string& key, const Bytes& value) {
  Note(key);
  PrefixStore::append(key, value);
}

void TidyStore::multiSet(const std::vector<std::string>& keys, const std::vector<Bytes>& values) {
  for (const std::string& key : keys) Note(key);
  PrefixStore::multiSet(keys, values);
}

// It would wait for a key that has been deleted since this rank saw it.
TidyStore::Bytes TidyStore::get(const std::string& key) {
  CheckOpen();
  return PrefixStore::get(key);
}

}  // namespace tenon
