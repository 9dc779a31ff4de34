#include "portable/runtime/call.h"

#include <algorithm>

#include "drivers/common/error.h"
#include "portable/runtime/library.h"
#include "portable/runtime/programs.h"

namespace tenon::portable {

using drivers::CheckCore;

void Decline() { throw drivers::CoreFailure{TENON_DECLINED}; }

TenonStatus Call::Run(const TenonLaunch& launch, const std::function<void(Call&)>& plan) {
  const Host& host = TheHost();
  const TenonTarget* target = TargetOf(launch.device);
  if (target == nullptr) return TENON_DECLINED;
  // Other exceptions are the caller's own, since a plan may hold its checks.
  try {
    Call call(launch, *target);
    plan(call);
    for (const Step& step : call.steps_) {
      const TenonDispatch dispatch{.size = sizeof(TenonDispatch),
                                   .program = step.program,
                                   .memories = step.memories.data(),
                                   .words = step.words.data(),
                                   .memory_count = static_cast<int32_t>(step.memories.size()),
                                   .word_count = static_cast<int32_t>(step.words.size()),
                                   .group_count = step.groups,
                                   .group_size = target->group_size};
      const TenonStatus status = host.compiler.launch(host.context, &launch, &dispatch);
      // Earlier steps may have written results, so neither another route nor another try will do.
      if (status == TENON_DECLINED) return host.core->fail(TENON_FAILED, "it declined a launch");
      if (status == TENON_OUT_OF_MEMORY && &step != call.steps_.data()) {
        return host.core->fail(TENON_FAILED, "%s", host.take_failure().c_str());
      }
      CheckCore(status);
      CountLaunch();
    }
    call.faults_.Fetch();
    return TENON_OK;
  } catch (const drivers::CoreFailure& failure) {
    return failure.status;
  } catch (const drivers::Error&) {
    return TENON_DECLINED;  // A view would have had too many dimensions.
  }
}

int64_t Call::busy_groups() const {
  return 4 * int64_t{std::max(TheHost().devices[launch_.device].compute_units, 1)};
}

View Call::Scratch(const Dims& shape, TenonDtype dtype, const Dims& order) {
  const int64_t bytes = std::max<int64_t>(drivers::CountOf(shape), 1) * drivers::ElementSize(dtype);
  auto block = std::ranges::find_if(
      scratch_, [&](const Block& each) { return each.free && each.bytes >= bytes; });
  if (block == scratch_.end()) {
    TenonBuffer buffer{.size = sizeof(TenonBuffer)};
    CheckCore(TheHost().core->scratch(&launch_, bytes, &buffer));
    block = scratch_.insert(block, {buffer, bytes});
  }
  block->free = false;
  return {block->buffer, dtype, shape, drivers::DenseStrides(shape, order)};
}

void Call::Release(const View& scratch) {
  for (Block& block : scratch_) {
    block.free |= block.buffer.memory == scratch.memory && block.buffer.offset == scratch.offset;
  }
}

void Call::Add(const std::string& text, std::vector<TenonMemory*> memories,
               std::vector<int64_t> words, int64_t groups) {
  // Some runtimes count a launch's items in 32 bits.
  DeclineUnless(groups <= std::min<int64_t>(INT32_MAX, UINT32_MAX / target_.group_size) &&
                8 * (memories.size() + words.size()) <= target_.argument_bytes);
  TenonProgram* program = ProgramFor(launch_, text);
  DeclineUnless(program != nullptr);
  steps_.emplace_back(program, std::move(memories), std::move(words), groups);
}

}  // namespace tenon::portable
