#include "tests/cuda/emulated/grid.h"

#include <ucontext.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "tests/cuda/emulated/stream.h"

namespace tenon::cuda {
namespace {

struct Fibre {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(256 << 10);
  int64_t shares;
  bool ended;
};

struct Crew {
  ucontext_t scheduler;
  std::array<Fibre, kBlock> fibres;
  std::array<std::array<Team::Slot, kBlock>, 2> slots;  // A thread may be one call ahead.
  std::function<void(int)> work;
};

Crew& ThisCrew() {
  thread_local Crew crew;
  return crew;
}

void RunFibre(int rank) {
  ThisCrew().work(rank);
  ThisCrew().fibres[rank].ended = true;
}

void RunTogether(int size, std::function<void(int)> work) {
  Crew& crew = ThisCrew();
  crew.work = std::move(work);
  for (int rank = 0; rank < size; ++rank) {
    Fibre& fibre = crew.fibres[rank];
    fibre.shares = fibre.ended = false;
    getcontext(&fibre.context);
    fibre.context.uc_stack = {.ss_sp = fibre.stack.data(), .ss_size = fibre.stack.size()};
    fibre.context.uc_link = &crew.scheduler;
    makecontext(&fibre.context, reinterpret_cast<void (*)()>(RunFibre), 1, rank);
  }
  for (int ended = 0; ended < size;) {
    for (int rank = size - 1; rank >= 0; --rank) {
      swapcontext(&crew.scheduler, &crew.fibres[rank].context);
      ended += crew.fibres[rank].ended;
    }
    if (ended == 0 || ended == size) continue;
    std::fputs("some threads of a team ended while others were waiting for them\n", stderr);
    std::abort();
  }
}

}  // namespace

const Team::Slot* Team::Share(const void* value, size_t bytes) const {
  if (size == 1) {
    thread_local Slot own;
    return static_cast<Slot*>(std::memcpy(&own, value, bytes));
  }
  Crew& crew = ThisCrew();
  Fibre& fibre = crew.fibres[rank];
  auto& slots = crew.slots[fibre.shares++ % 2];
  std::memcpy(&slots[rank], value, bytes);
  swapcontext(&fibre.context, &crew.scheduler);
  return slots.data();
}

// Backwards, since a GPU promises no order.
void QueueTeams(Call& call, int64_t count, int size,
                const std::function<void(const Team&, int64_t)>& body) {
  const auto parameter = [=](int rank) {
    for (int64_t i = count - 1; i >= 0; --i) body({rank, size}, i);
  };
  const bool queued =
      call.stream()->Launch([=] { size == 1 ? parameter(0) : RunTogether(size, parameter); });
  Check(queued ? cudaSuccess : cudaErrorInvalidResourceHandle, "a launch");
}

}  // namespace tenon::cuda
