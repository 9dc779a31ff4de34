#include "portable/general/program.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tenon::portable {

Program::Program(Call& call, TenonDtype compute, bool specialised)
    : call_(call), compute_(Wide(compute)), specialised_(specialised) {
  DeclineUnless(!drivers::IsComplex(compute) && (compute != TENON_FLOAT64 || call.has_float64()));
  text_.reserve(1024);
  arguments_.reserve(256);
  memories_.reserve(8);
  words_.reserve(64);
  Define("T_DTYPE", compute_);
  Define("HAS_FLOAT64", call.has_float64());
  Define("VECTOR_WIDTH", call.target().vector_width);
  Define("SPECIALISED", specialised);
  // Integers are all computed as i64, and then wrapped.
  Define("COMPUTE", Dtype(compute_ == TENON_INT64 ? compute : compute_));
}

int64_t Program::room() const {
  // Larger structs are slow to launch.
  const int64_t most = std::min<uint64_t>(call_.target().argument_bytes, 4096) / 8;
  return most - std::ssize(memories_) - std::ssize(words_);
}

int64_t Program::Word(int64_t value) {
  words_.push_back(value);
  return next_word() - 1;
}

int64_t Program::WordOf(const Operand& number) const {
  if (compute_ == TENON_FLOAT64) return std::bit_cast<int64_t>(number.real);
  if (compute_ == TENON_FLOAT32) return std::bit_cast<uint32_t>(static_cast<float>(number.real));
  return number.integers[0];
}

int64_t Program::Memory(TenonMemory* memory) {
  memories_.push_back(memory);
  return std::ssize(memories_) - 1;
}

std::string Program::Step(int64_t stride) {
  std::string step;
  if (specialised_ && (stride == 0 || stride == 1)) {
    Append(step, stride);
  } else {
    Append(step, "W(", Word(stride), ")");
  }
  return step;
}

std::string Program::Dtype(TenonDtype dtype) {
  DeclineUnless(!drivers::IsComplex(dtype) && (dtype != TENON_FLOAT64 || call_.has_float64()));
  if (drivers::IsFloat8(dtype)) Define("USES_FLOAT8", 1);
  std::string expression;
  if (specialised_) {
    Append(expression, dtype);
  } else {
    Append(expression, "W(", Word(dtype), ")");
  }
  return expression;
}

std::string Program::RefTo(const View& view, std::string_view offset) {
  std::string ref;
  Append(ref, "ref(memory", Memory(view.memory), " + W(", Word(view.memory ? view.offset : 0),
         "), ");
  Append(ref, Dtype(view.dtype), ", ", offset, ")");
  return ref;
}

void Program::Pass(const Operand& operand, std::string_view place) {
  struct Form {
    std::string_view type, before, after;
  };
  // In the order of Operand::Kind.
  static constexpr Form kForms[] = {{"T", "narrow(get(", ", 0), COMPUTE)"},
                                    {"i64", "get_long(", ", 0)"},
                                    {"Ref", "", ""},
                                    {"i64", "", ""},
                                    {"T", "number(", ")"},
                                    {"i64", "", ""},
                                    {"Triple", "triple(", ")"},
                                    {"Fault", "fault_site(", ")"}};
  const Form& form = kForms[operand.kind];
  Append(parameters_, ", ", form.type, " ", operand.name);
  Append(arguments_, ", ", form.before, place, form.after);
}

void Program::Pass(const Operand& operand) {
  if (operand.kind == Operand::kDefine) return Define(operand.name, operand.integers[0]);
  if (operand.moves()) return Pass(operand, RefTo(operand.view, "0"));
  std::string words;
  if (operand.kind == Operand::kFault) Append(words, "memory", Memory(operand.record), ", ");
  Append(words, "W(",
         Word(operand.kind == Operand::kNumber ? WordOf(operand) : operand.integers[0]));
  for (int i = 1; i < 3 && operand.kind >= Operand::kTriple; ++i) {
    Append(words, "), W(", Word(operand.integers[i]));
  }
  Pass(operand, words += ")");
}

void Program::Launch(std::string_view kernel, const Code& code, int64_t groups) {
  // An empty tensor has no memory. Nothing reads it, so any other will do.
  const auto some = std::ranges::find_if(memories_, [](auto* memory) { return memory != nullptr; });
  if (groups == 0 || some == memories_.end()) return;
  std::ranges::replace(memories_, static_cast<TenonMemory*>(nullptr), +*some);

  Append(text_, "#define MEMORIES");
  for (int64_t i = 0; i < std::ssize(memories_); ++i) Append(text_, " MEMORY(memory", i, "),");
  Append(text_, "\n");
  Define("WORD_COUNT", next_word());
  Define("PARAMETERS", "int compute", parameters_);
  Define("ARGUMENTS", "COMPUTE", arguments_);
  if (!call_.serial()) {
    std::string fields = "int compute" + parameters_, unpacked = "loaded.compute";
    for (size_t comma = 0; (comma = fields.find(',', comma)) != std::string::npos;) {
      fields[comma] = ';';
      const size_t name = fields.find(' ', comma + 2) + 1;
      Append(unpacked, ", loaded.",
             std::string_view(fields).substr(name, fields.find(',', name) - name));
    }
    Define("FIELDS", fields);
    Define("UNPACKED(loaded)", unpacked);
  }
  Append(text_, "#include \"dialect.cl\"\n#include \"math.cl\"\n");
  if (!code.section.empty()) Define(code.section);
  if (!code.file.empty()) Append(text_, "#include \"", code.file, "\"\n");
  if (!code.statements.empty()) Define("STATEMENTS", code.statements);
  Append(text_, "#include \"", kernel, "\"\n");
  call_.Add(text_, std::move(memories_), std::move(words_), groups);
}

}  // namespace tenon::portable
