// The rules that the headers lay on a driver, and the checks that are about each.
#ifndef TENON_SDK_CONFORMANCE_RULES_H_
#define TENON_SDK_CONFORMANCE_RULES_H_

#include <span>
#include <string>

namespace tenon::conformance {

struct Rule {
  const char* name;  // "subject.what"
  // Patterns, with spaces between them. Empty for a rule that only a part of a check is under.
  const char* checks;
  const char* text;
};

std::span<const Rule> Rules();
std::string HeaderOf(const Rule& rule);
// The first whose patterns match. Throws if there is none.
const Rule& RuleOf(const std::string& check);
// The lines that end a failure's message.
std::string Cite(const char* rule, const char* verb = "breaks");

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_RULES_H_
