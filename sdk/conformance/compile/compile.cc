// The compile extension, with small programs that each show one rule of its header.
#include "tenon/ext/compile.h"

#include <bit>
#include <cmath>
#include <numeric>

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
    Expect(table.target && table.compile && table.load && table.launch && table.unload,
           "every function of the compile extension is required");
    Require(table.target(session.context, device, &target), "target");
    Expect(target.identity != nullptr && *target.identity != '\0' && target.prelude != nullptr,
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
      static_cast<std::string*>(sink)->assign(static_cast<const char*>(bytes), count);
    };
    return table.compile(session_.context, launch.device, source.c_str(), emit, &binary);
  }

  TenonProgram* Load(std::string binary) const {
    TenonProgram* program = nullptr;
    Require(table.load(session_.context, launch.device, binary.data(), binary.size(), &program),
            "load");
    Expect(program != nullptr, "load gave a NULL handle");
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
    const TenonDispatch dispatch = {sizeof(dispatch),
                                    program,
                                    memories,
                                    words.data(),
                                    2,
                                    static_cast<int32_t>(words.size()),
                                    groups,
                                    target.group_size};
    Require(table.launch(session_.context, &on, &dispatch), "launch");
    std::ranges::fill(words, -1);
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
      "if (place() == 0) {\n  LONGS(first)[0] = none != none;\n"
      "  LONGS(first)[1] = (long)((big + 1.0f) - big);\n"
      "  LONGS(first)[2] = sizeof(exp(zero)) + (signed char)words.at[2];\n}",
      3);
  const Words found = compiler.Run(program, 3, {0, int64_t{1} << 30, 255}, 1);
  Expect(found[0] == 1 && found[1] == 0, "the compiler assumes no NaN, or reorders sums");
  Expect(found[2] == 3, "exp has no overload for float");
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

void LaunchesFromThreads(Session& session) {
  const Compiler compiler(session);
  constexpr int64_t kLaunches = 500;
  TenonProgram* program =
      compiler.Build("if (place() == 0) LONGS(first)[words.at[0]] += words.at[1];", 2);
  const auto launch_many = [&](int64_t start) {
    const TenonLaunch launch = session.NewLaunch();
    const TenonBuffer memory = session.Upload(launch, Words(kLaunches));
    for (int64_t i = 0; i < kLaunches; ++i) {
      compiler.Launch(launch, program, memory, memory, {i, start + i}, 1);
    }
    Expect(session.Download<int64_t>(launch, memory, kLaunches) == Ramp(kLaunches, start),
           "threads that launch one program got each other's arguments");
  };
  std::vector<std::jthread> threads;
  for (const int64_t start : {1000, 2000, 3000, 4000}) threads.emplace_back(launch_many, start);
  threads.clear();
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
      {"compile.reports_errors", ReportsErrors},
      {"compile.launches_from_threads", LaunchesFromThreads},
  };
}

}  // namespace tenon::conformance
