// As much of PyTorch's notation for an operator as the checks need.
#ifndef TENON_SDK_CONFORMANCE_OPERATORS_SCHEMA_H_
#define TENON_SDK_CONFORMANCE_OPERATORS_SCHEMA_H_

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace tenon::conformance {

struct Schema {
  struct Type {
    std::string name;  // With no alias, as "Tensor", "int[2]" or "Tensor?".
    bool aliased, written;
  };

  explicit Schema(std::string_view text) {
    const size_t open = text.find('('), arrow = text.rfind("->");
    if (open == 0 || open > arrow || arrow == std::string_view::npos) return;
    name = text.substr(0, open);
    arguments = Types(text.substr(open, arrow - open));
    results = Types(text.substr(arrow + 2));
  }

  bool ReturnsNew() const {
    return !results.empty() && std::ranges::all_of(results, [](const Type& type) {
      return !type.aliased &&
             (type.name == "Tensor" || type.name == "Tensor?" || type.name == "Tensor[]");
    });
  }
  bool ReturnsWritten() const {
    return std::ranges::any_of(arguments, &Type::written) &&
           std::ranges::all_of(results, &Type::written);
  }

  std::string name;  // Empty if the text is no schema.
  std::vector<Type> arguments, results;

 private:
  // Of a list in brackets, or of one item.
  static std::vector<Type> Types(std::string_view text) {
    std::vector<Type> types;
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    if (text.starts_with('(')) text = text.substr(1, text.rfind(')') - 1);
    Type type{};
    bool ended = false, in_alias = false;
    int depth = 0;
    char quote = 0;
    for (const char c : std::string(text) + ",") {
      if (quote != 0 || c == '"' || c == '\'') {
        quote = quote == 0 ? c : quote == c ? 0 : quote;
        continue;
      }
      depth += (c == '(' || c == '[' ? 1 : 0) - (c == ')' || c == ']' ? 1 : 0);
      if (c == ',' && depth == 0) {
        if (!type.name.empty() && type.name != "*") types.push_back(type);
        type = {}, ended = false;
      } else if (!ended && (c == '(' || in_alias)) {
        type.aliased = true, type.written |= c == '!', in_alias = c != ')';
      } else if (c == ' ') {
        ended = !type.name.empty();
      } else if (!ended) {
        type.name += c;
      }
    }
    return types;
  }
};

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_OPERATORS_SCHEMA_H_
