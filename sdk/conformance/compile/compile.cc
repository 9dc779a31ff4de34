// The compile extension, with small programs that each show one rule of its header.
#include "tenon/ext/compile.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <latch>
#include <numeric>

#include "sdk/conformance/calls/interleave.h"
#include "sdk/conformance/numbers.h"
#include "sdk/conformance/runtime/filler.h"
#include "sdk/conformance/suites.h"
#include "sdk/extensions.h"

namespace tenon::conformance {
namespace {

using Words = std::vector<int64_t>;

class Compiler {
 public:
  explicit Compiler(Session& session, int32_t device = 0)
      : session_(session), launch(session.NewLaunch(device)) {
    const auto found =
        FindExtension<TenonCompiler>(ExtensionsOf(session.tables), TENON_EXT_COMPILE);
    Need(found.has_value());
    table = *found;
    ExpectRule("driver.required",
               table.target && table.compile && table.load && table.launch && table.unload,
               "every function of the compile extension is required");
    Require(table.target(session.context, device, &target), "target");
    ExpectRule("compile.target",
               target.identity != nullptr && *target.identity != '\0' && target.prelude != nullptr,
               "the target lacks its identity or its prelude");
  }

  // `body` has the memories `first` and `second`, and `words.at`.
  TenonStatus Compile(const std::string& body, size_t word_count, std::string& binary) const {
    const std::string source =
        Join("#define TENON_GROUP_SIZE ", target.group_size, "\n", target.prelude,
             "\ntypedef struct { long at[", word_count, "]; } Words;\n",
             "#define LONGS(memory) ((TENON_GLOBAL long*)(memory))\n",
             "TENON_FUNCTION long place(void) { return (long)TENON_GROUP * TENON_GROUP_SIZE + "
             "TENON_ITEM; }\n",
             "TENON_KERNEL void tenon_main(TENON_GLOBAL char* first, TENON_GLOBAL char* second, ",
             "const Words words) {\n", body, "\n}\n");
    const auto emit = [](void* sink, const void* bytes, size_t count) {
      static_cast<std::vector<std::string>*>(sink)->emplace_back(static_cast<const char*>(bytes),
                                                                 count);
    };
    const std::string identity = target.identity, prelude = target.prelude;
    std::vector<std::string> emitted;
    const TenonStatus status =
        table.compile(session_.context, launch.device, source.c_str(), emit, &emitted);
    ExpectRule("compile.target", identity == target.identity && prelude == target.prelude,
               "the target's strings changed during a compilation");
    if (status != TENON_OK) return status;
    ExpectRule("compile.emit", emitted.size() == 1, "compile called emit ", emitted.size(),
               " times");
    binary = emitted[0];
    return status;
  }

  TenonProgram* Load(std::string binary) const {
    TenonProgram* program = nullptr;
    Require(table.load(session_.context, launch.device, binary.data(), binary.size(), &program),
            "load");
    ExpectRule("handles.not_null", program != nullptr, "load gave a NULL handle");
    std::ranges::fill(binary, 0);  // It was only lent.
    return program;
  }

  TenonProgram* Build(const std::string& body, size_t word_count = 1) const {
    std::string binary;
    Require(Compile(body, word_count, binary), "compile");
    return Load(binary);
  }

  void Launch(const TenonLaunch& on, TenonProgram* program, const TenonBuffer& first,
              const TenonBuffer& second, Words words, int32_t groups) const {
    TenonMemory* memories[] = {first.memory, second.memory};
    TenonDispatch dispatch = {sizeof(dispatch),
                              program,
                              memories,
                              words.data(),
                              2,
                              static_cast<int32_t>(words.size()),
                              groups,
                              target.group_size};
    const TenonStatus status = table.launch(session_.context, &on, &dispatch);
    ExpectRule("compile.launch", status != TENON_DECLINED, "launch declined ", groups, " groups");
    Require(status, "launch");
    // They were only lent.
    explicit_bzero(words.data(), words.size() * sizeof(int64_t));
    explicit_bzero(static_cast<void*>(memories), sizeof(memories));
    explicit_bzero(&dispatch, sizeof(dispatch));
  }

  // What the program leaves in `count` longs of one memory, which it gets twice.
  Words Run(TenonProgram* program, size_t count, const Words& words, int32_t groups) const {
    const TenonBuffer memory = session_.Upload(launch, Words(count));
    Launch(launch, program, memory, memory, words, groups);
    Words found = session_.Download<int64_t>(launch, memory, count);
    Require(table.unload(session_.context, program), "unload");
    return found;
  }

 private:
  Session& session_;

 public:
  TenonCompiler table;
  TenonTarget target = {sizeof(TenonTarget)};
  const TenonLaunch launch;
};

Words Ramp(size_t count, int64_t start) {
  Words ramp(count);
  std::iota(ramp.begin(), ramp.end(), start);
  return ramp;
}

void DescribesTargets(Session& session) {
  for (int32_t device = 0; device < session.device_count; ++device) {
    const TenonTarget target = Compiler(session, device).target;
    Expect(target.group_size <= 1024 && std::has_single_bit(uint32_t(target.group_size)),
           "group_size is ", target.group_size, ", and must be a power of two up to 1,024");
    Expect(target.shared_bytes >= 16384, "shared_bytes is under 16,384");
    Expect(target.argument_bytes >= 1024, "argument_bytes is under 1,024");
    Remark(Join("groups of ", target.group_size, ", vectors of ", target.vector_width,
                target.flags & TENON_TARGET_FLOAT64 ? "" : ", no float64"));
  }
}

// The binary comes from the first device, and runs on the last one of that identity.
void NumbersItems(Session& session) {
  const Compiler first(session), last(session, session.device_count - 1);
  const Compiler& other = std::string(first.target.identity) == last.target.identity ? last : first;
  std::string binary;
  Require(first.Compile("LONGS(first)[place()] += words.at[0] + place();", 1, binary), "compile");
  // More groups than 16 bits count.
  const int32_t groups = first.target.group_size > 64 ? 700 : 70'000;
  const size_t count = size_t{1} * groups * first.target.group_size;
  Expect(other.Run(other.Load(binary), count, {int64_t{1} << 40}, groups) ==
             Ramp(count, int64_t{1} << 40),
         "TENON_GROUP and TENON_ITEM do not number each item once, or a long has under 64 bits");
}

void PassesArguments(Session& session) {
  const Compiler compiler(session);
  const size_t count = std::min<uint64_t>(compiler.target.argument_bytes, 4096) / 8 - 2;
  TenonProgram* program =
      compiler.Build(Join("if (place() == 0) for (int i = 0; i < ", count, "; ++i) {\n",
                          "  LONGS(first)[i] = words.at[i];\n  LONGS(second)[i] += 1;\n}"),
                     count);
  Expect(compiler.Run(program, count, Ramp(count, 5), 1) == Ramp(count, 6),
         "words that fill argument_bytes, or a memory that comes twice, did not arrive");
}

// It has no loop, at which a CPU's compiler might put a barrier of its own.
void SharesAndWaits(Session& session) {
  const Compiler compiler(session);
  constexpr int32_t kGroups = 5;
  TenonProgram* program = compiler.Build(
      "TENON_SHARED long cells[2048];\n"
      "const int own = 2047 - TENON_ITEM, next = 2047 - (TENON_ITEM + 1) % TENON_GROUP_SIZE;\n"
      "cells[own] = place();\nTENON_BARRIER();\n"
      "const long first_seen = cells[next];\nTENON_BARRIER();\n"
      "cells[own] = words.at[0] * place();\nTENON_BARRIER();\n"
      "LONGS(first)[place()] = first_seen + cells[next];");
  const int64_t size = compiler.target.group_size;
  const Words found = compiler.Run(program, kGroups * size, {3}, kGroups);
  for (int64_t i = 0; i < std::ssize(found); ++i) {
    Expect(found[i] == 4 * (i / size * size + (i + 1) % size),
           "a TENON_SHARED array is not each group's own, or TENON_BARRIER() does not wait");
  }
}

void KeepsIeeeRules(Session& session) {
  const Compiler compiler(session);
  TenonProgram* program = compiler.Build(
      "const float zero = (float)words.at[0], big = (float)words.at[1], none = zero / zero;\n"
      "const float root = (float)words.at[3], square = root * root;\n"
      "if (place() == 0) {\n  LONGS(first)[0] = none != none;\n"
      "  LONGS(first)[3] = (long)(square - (float)words.at[4]);\n"
      "  LONGS(first)[1] = (long)((big + 1.0f) - big);\n"
      "  LONGS(first)[2] = sizeof(exp(zero)) + (signed char)words.at[2];\n}",
      5);
  // A float cannot hold the last bit of this number's square.
  constexpr int64_t kRoot = 4097;
  const Words found =
      compiler.Run(program, 4, {0, int64_t{1} << 30, 255, kRoot, kRoot * kRoot - 1}, 1);
  Expect(found[0] == 1 && found[1] == 0, "the compiler assumes no NaN, or reorders sums");
  Expect(found[2] == 3, "exp has no overload for float");
  ExpectRule("compile.unfused", found[3] == 0,
             "a product was not rounded before a later statement used it");
}

// What the target offers beyond the required: double, and instructions for 16-bit floats.
void KeepsItsOffers(Session& session) {
  const Compiler compiler(session);
  const bool wide = (compiler.target.flags & TENON_TARGET_FLOAT64) != 0;
  const float values[] = {1 + 0x1p-11F, 1 + 0x3p-11F, 1 + 0x1p-8F, 1 + 0x3p-8F,
                          -0.3F,        65520,        1e-6F};
  constexpr size_t kCount = std::size(values);
  Words words;
  for (const float value : values) words.push_back(std::bit_cast<int32_t>(value));
  const auto code = [&](size_t i, TenonDtype dtype) {
    uint16_t bits = 0;
    Store(values[i], dtype, reinterpret_cast<char*>(&bits));
    return bits;
  };
  for (size_t i = 0; i < kCount; ++i) words.push_back(code(i, TENON_FLOAT16));
  const std::string body = Join(
      "if (place() == 0) for (int i = 0; i < ", kCount, "; ++i) {\n",
      "  TENON_GLOBAL long* out = LONGS(first) + 4 * i;\n",
      "  union { int bits; float value; } x;\n  x.bits = (int)words.at[i];\n",
      "  out[0] = out[1] = out[2] = out[3] = -1;\n",
      wide ? "  const double big = 1e10, sum = sqrt((double)x.value * x.value) + big;\n  out[3] = "
             "(long)(sum - big + 0.5);\n"
           : "",
      "#ifdef TENON_TO_FLOAT16\n  out[0] = (unsigned short)TENON_TO_FLOAT16(x.value);\n#endif\n",
      "#ifdef TENON_TO_BFLOAT16\n  out[1] = (unsigned short)TENON_TO_BFLOAT16(x.value);\n#endif\n",
      "#ifdef TENON_FROM_FLOAT16\n  x.value = TENON_FROM_FLOAT16((unsigned short)words.at[", kCount,
      " + i]);\n  out[2] = x.bits;\n#endif\n}");
  const Words found = compiler.Run(compiler.Build(body, words.size()), 4 * kCount, words, 1);
  for (size_t i = 0; i < kCount; ++i) {
    const auto expect = [&](const char* macro, int64_t gave, int64_t exact) {
      ExpectRule("compile.conversions", gave == -1 || gave == exact, macro, " gave the bits ",
                 std::hex, gave, " and not ", exact, ", for ", values[i]);
    };
    const float widened = Rounded(values[i], TENON_FLOAT16).real();
    expect("TENON_TO_FLOAT16", found[4 * i], code(i, TENON_FLOAT16));
    expect("TENON_TO_BFLOAT16", found[4 * i + 1], code(i, TENON_BFLOAT16));
    expect("TENON_FROM_FLOAT16", found[4 * i + 2], std::bit_cast<int32_t>(widened));
    Expect(!wide || found[4 * i + 3] == std::lround(std::abs(values[i])),
           "a double has too few bits");
  }
}

void LoadsInAnotherProcess(Session& session) {
  const Compiler compiler(session);
  TenonStore* store = session.stores;
  std::string binary;
  if (session.rank == 0) {
    Require(compiler.Compile("if (place() == 0) LONGS(first)[0] = 7;", 1, binary), "compile");
    Require(FakeCore()->store_set(store, "binary", binary.data(), binary.size()), "the store");
    return;
  }
  size_t length = 0;
  while (FakeCore()->store_get(store, "binary", binary.data(), 0, &length) != TENON_OK) continue;
  binary.resize(length);
  Require(FakeCore()->store_get(store, "binary", binary.data(), length, &length), "the store");
  Expect(compiler.Run(compiler.Load(binary), 1, {0}, 1)[0] == 7,
         "another process's binary did not run");
}

void ReportsErrors(Session& session) {
  const Compiler compiler(session);
  std::string binary;
  LastError().clear();
  const TenonStatus status = compiler.Compile("LONGS(first)[0] = no_such_name;", 1, binary);
  Expect(status != TENON_OK, "compile took a source with an undeclared name");
  Expect(LastError().find("no_such_name") != std::string::npos,
         "the failure does not give the compiler's log: ", Describe(status));
  Expect(compiler.Run(compiler.Build("if (place() == 0) LONGS(first)[0] = 7;"), 1, {0}, 1)[0] == 7,
         "the compiler does not work after a failure");
}

void CompilesFromThreads(Session& session) {
  std::latch ready(2);
  const auto build = [&](int64_t number) {
    const Compiler compiler(session);
    ready.arrive_and_wait();
    TenonProgram* program =
        compiler.Build(Join("if (place() == 0) LONGS(first)[0] = ", number, ";"));
    Expect(compiler.Run(program, 1, {0}, 1)[0] == number,
           "a thread got the program that another compiled meanwhile");
  };
  const std::jthread other(build, 1);
  build(2);
}

constexpr char kAdd[] = "if (place() == 0) LONGS(first)[words.at[0]] += words.at[1];";

void QueuesLaunches(Session& session) {
  const Compiler compiler(session);
  const TenonLaunch& launch = compiler.launch;
  const Filler filler(session, launch);
  TenonProgram* program = compiler.Build(kAdd, 2);
  const TenonBuffer memory = session.Upload(launch, Words{0, 0, 10, 20});
  compiler.Launch(launch, program, memory, memory, {0, 0}, 1);  // The first may be slow.
  filler.Queue();
  session.Copy(launch, memory, Offset(memory, 16), 16);
  for (const int64_t i : {0, 1}) compiler.Launch(launch, program, memory, memory, {i, i + 1}, 1);
  if (session.Download<int64_t>(launch, memory, 2) != Words{11, 22}) {
    Breach(nullptr, "launches on a busy stream ran ahead of it, or read their arguments late");
  }
  Require(compiler.table.unload(session.context, program), "unload");
}

void LaunchesFromThreads(Session& session) {
  const Compiler compiler(session);
  constexpr int kLaunches = 400;
  TenonProgram* program = compiler.Build(kAdd, 2);
  const TenonLaunch launches[] = {compiler.launch, session.NewLaunch()};
  const TenonBuffer memories[] = {session.Upload(launches[0], Words(kLaunches)),
                                  session.Upload(launches[1], Words(kLaunches))};
  const auto counts = Interleave(session, launches, kLaunches, [&](int thread, int i) {
    compiler.Launch(launches[thread], program, memories[thread], memories[thread],
                    {i, 1000 * (thread + 1) + i}, 1);
  });
  for (const int thread : {0, 1}) {
    Words expected = Ramp(counts[thread], 1000 * (thread + 1));
    expected.resize(kLaunches);
    Expect(session.Download<int64_t>(launches[thread], memories[thread], kLaunches) == expected,
           "threads that launch one program got each other's arguments");
  }
  Require(compiler.table.unload(session.context, program), "unload");
}

}  // namespace

Checks CompileChecks() {
  return {
      {"compile.describes_targets", DescribesTargets},
      {"compile.numbers_items", NumbersItems},
      {"compile.passes_arguments", PassesArguments},
      {"compile.shares_and_waits", SharesAndWaits},
      {"compile.keeps_ieee_rules", KeepsIeeeRules},
      {"compile.keeps_its_offers", KeepsItsOffers},
      {"compile.loads_in_another_process", LoadsInAnotherProcess, /*world=*/2},
      {"compile.reports_errors", ReportsErrors},
      {"compile.from_threads", CompilesFromThreads},
      {"compile.queues_launches", QueuesLaunches},
      {"compile.launches_from_threads", LaunchesFromThreads},
  };
}

}  // namespace tenon::conformance
