#include "device/stream/caller.h"

#include <unistd.h>

#include <atomic>
#include <utility>

namespace tenon {
namespace {

std::atomic<Tick> clock = 1;
uint64_t (*find_thread)() = []() -> uint64_t { return gettid(); };
thread_local const Caller* served = nullptr;

}  // namespace

Tick CurrentTick() { return clock; }
Tick NextTick() { return ++clock; }

Caller Caller::Current() { return served != nullptr ? *served : Caller{find_thread(), clock}; }

void SetThreadFinder(uint64_t (*find)()) { find_thread = find; }

BackgroundScope::BackgroundScope(Caller caller)
    : caller_(caller), outer_(std::exchange(served, &caller_)) {}
BackgroundScope::~BackgroundScope() { served = outer_; }

bool InBackground() { return served != nullptr; }

}  // namespace tenon
