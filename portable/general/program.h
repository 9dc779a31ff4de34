// Writes one launch: the macros that configure a kernel of portable/source, and its arguments.
//
// The text is the key of the program, so whatever may change from call to call goes in a word.
#ifndef TENON_PORTABLE_GENERAL_PROGRAM_H_
#define TENON_PORTABLE_GENERAL_PROGRAM_H_

#include <charconv>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "portable/general/operand.h"

namespace tenon::portable {

// A call of fewer elements takes a program that serves every dtype and layout. Compiling one for
// its own would cost more than a million such calls could save.
inline constexpr int64_t kWorthSpecialising = 2048;

// Streams are too slow for what every launch does.
template <typename... Parts>
void Append(std::string& text, const Parts&... parts) {
  const auto add = [&]<typename Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      char digits[24];
      text.append(digits, std::to_chars(digits, std::end(digits), int64_t{part}).ptr);
    } else {
      text.append(std::string_view(part));
    }
  };
  (add(parts), ...);
}

class Program {
 public:
  // A specialised program has its dtypes, and its unit and zero steps, as constants.
  Program(Call& call, TenonDtype compute, bool specialised);

  bool specialised() const { return specialised_; }
  // The room that is left for pointers and words.
  int64_t room() const;

  template <typename... Parts>
  void Define(std::string_view name, const Parts&... parts) {
    Append(text_, "#define ", name, " ", parts..., "\n");
  }
  // Returns the word's number.
  int64_t Word(int64_t value);
  int64_t WordOf(const Operand& number) const;
  int64_t next_word() const { return std::ssize(words_); }
  // Defines `name` as a word.
  void Argument(std::string_view name, int64_t value) { Define(name, "W(", Word(value), ")"); }
  // Returns the pointer's number.
  int64_t Memory(TenonMemory* memory);

  // These return expressions.
  std::string Step(int64_t stride);
  std::string Dtype(TenonDtype dtype);
  std::string RefTo(const View& view, std::string_view offset);

  // Makes an operand a parameter of the code. `place` is its Ref, or a Position's value.
  void Pass(const Operand& operand, std::string_view place);
  // For one that is the same at every element.
  void Pass(const Operand& operand);

  void Launch(std::string_view kernel, const Code& code, int64_t groups);

 private:
  Call& call_;
  const TenonDtype compute_;
  const bool specialised_;
  std::string text_, parameters_, arguments_;
  std::vector<TenonMemory*> memories_;
  std::vector<int64_t> words_;
};

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_PROGRAM_H_
